//! Tells which files are alike, and names them together.

const ANY: char = '*';

fn is_number(letter: char) -> bool {
    letter.is_ascii_digit() || letter == ANY
}

/// A path in turns of text and of numbers. A point between digits belongs to its number.
fn runs(mut path: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let in_number = is_number(path.chars().next()?);
        let goes_on = |&(at, letter): &(usize, char)| match letter {
            '.' if in_number => path[at + 1..].starts_with(is_number),
            _ => is_number(letter) == in_number,
        };
        let end = path.char_indices().find(|it| !goes_on(it));
        let run;
        (run, path) = path.split_at(end.map_or(path.len(), |it| it.0));
        Some(run)
    })
}

/// Like files have the same one: their path without its numbers.
pub fn pattern(path: &str) -> String {
    runs(path)
        .map(|it| if it.starts_with(is_number) { "*" } else { it })
        .collect()
}

/// Stands for all the files beside this one.
pub fn all_in_folder(path: &str) -> String {
    format!("{}/{ANY}", path.rsplit_once('/').map_or("", |it| it.0))
}

/// What two paths of one pattern have in common.
pub fn in_common(first: &str, second: &str) -> String {
    let pairs = runs(first).zip(runs(second));
    pairs.map(|(a, b)| if a == b { a } else { "*" }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn like_files_differ_in_their_numbers_only() {
        let [first, second] = ["/u7/run/0.005/é2.h5", "/u7/run/1/é13.h5"];
        assert_eq!(pattern(first), "/u*/run/*/é*.h*");
        assert_eq!(pattern(first), pattern(second));
        let common = in_common(first, second);
        assert_eq!(common, "/u7/run/*/é*.h5");
        assert_eq!(pattern(&common), pattern(first));
        assert_eq!(all_in_folder(first), "/u7/run/0.005/*");
    }
}
