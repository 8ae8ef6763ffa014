//! Words, figures and links within a line, and headings.

use std::ops::RangeInclusive;

use kpx_analysis::figure::Figure;
use kpx_analysis::report::Basis;
use kpx_records::site::Site;
use kpx_records::wording::{self, plain};

use super::marks::{margin, marked};

use super::names::{self, DistinctNames};

/// Joins anything that converts to `RichText`.
macro_rules! rich {
    ($($part:expr),* $(,)?) => {
        $crate::document::rich_text::RichText::from_iter([
            $($crate::document::rich_text::RichText::from($part)),*
        ])
    };
}
pub(crate) use rich;

/// Every string that enters it loses what a terminal would act on.
#[derive(Clone, Default)]
pub struct RichText(Vec<Inline>);

#[derive(Clone)]
pub enum Inline {
    Words(String),
    Figure(Figure),
    Strong(RichText),
    /// A name from the program, and all of it if it was shortened.
    Code {
        shown: String,
        whole: Option<String>,
    },
    /// What the user is to type.
    Command(String),
    Link(LinkTarget, RichText),
}

/// A view that lacks the target shows no link.
#[derive(Clone)]
pub enum LinkTarget {
    Section(&'static str),
    /// The hottest of these lines.
    SourceLines {
        file: String,
        lines: RangeInclusive<u32>,
    },
    /// Its hottest line.
    Function {
        name: String,
        file: Option<String>,
    },
}

impl LinkTarget {
    pub fn source_line(file: Option<&str>, line: Option<u32>) -> Option<Self> {
        let (file, line) = (file?.to_owned(), line?);
        Some(Self::SourceLines {
            file,
            lines: line..=line,
        })
    }
}

impl RichText {
    pub fn code(shown: &str, whole: Option<&str>) -> Self {
        let (shown, whole) = (plain(shown), whole.map(plain));
        Self(vec![Inline::Code { shown, whole }])
    }

    /// Words of kpx's own, in which backticks enclose commands.
    pub fn prose(words: &str) -> Self {
        if words.matches('`').count() % 2 == 1 {
            return words.into();
        }
        let kinds = [Inline::Words, Inline::Command].into_iter().cycle();
        Self(
            words
                .split('`')
                .zip(kinds)
                .map(|(part, kind)| kind(plain(part)))
                .collect(),
        )
    }

    pub fn function(name: &str) -> Self {
        Self::code(&wording::brief(name), Some(name))
    }

    /// Without template arguments or outer scopes, where many names share the room.
    pub fn short_function(name: &str) -> Self {
        Self::code(&names::shortest(name), Some(name))
    }

    /// The same, with what tells it from the others that would look alike.
    pub fn function_among(name: &str, others: &DistinctNames) -> Self {
        Self::code(&others.short(name), Some(name))
    }

    /// `solve.c:42`.
    pub fn place(file: Option<&str>, line: Option<u32>) -> Self {
        Self::from(wording::place(file, line)).linked(LinkTarget::source_line(file, line))
    }

    /// Where an MPI call is made.
    pub fn caller(call: &str, site: &Site) -> Self {
        Self::site(wording::caller(call, site), site)
    }

    fn site(shown: Option<String>, site: &Site) -> Self {
        Self::code(shown.as_deref().unwrap_or("?"), site.function.as_deref())
            .linked(LinkTarget::source_line(site.file.as_deref(), site.line))
    }

    pub fn joined(parts: impl IntoIterator<Item = Self>, separator: &str) -> Self {
        let separated = parts.into_iter().flat_map(|it| [separator.into(), it]);
        separated.skip(1).collect()
    }

    pub fn strong(self) -> Self {
        Self(vec![Inline::Strong(self)])
    }

    pub fn linked(self, target: impl Into<Option<LinkTarget>>) -> Self {
        match target.into() {
            Some(target) => Self(vec![Inline::Link(target, self)]),
            None => self,
        }
    }

    pub fn inlines(&self) -> &[Inline] {
        &self.0
    }

    /// With `strong` around what stands out.
    pub fn spelled(&self, strong: [&str; 2]) -> String {
        let spell = |inline: &Inline| match inline {
            Inline::Words(shown) | Inline::Code { shown, .. } => shown.clone(),
            Inline::Command(it) => format!("`{it}`"),
            Inline::Figure(it) => marked(*it) + &margin(*it).unwrap_or_default(),
            Inline::Strong(it) => [strong[0], &it.spelled(strong), strong[1]].concat(),
            Inline::Link(_, it) => it.spelled(strong),
        };
        self.0.iter().map(spell).collect()
    }

    pub fn unstyled(&self) -> String {
        self.spelled(["", ""])
    }
}

impl FromIterator<Self> for RichText {
    fn from_iter<I: IntoIterator<Item = Self>>(parts: I) -> Self {
        Self(parts.into_iter().flat_map(|it| it.0).collect())
    }
}

impl From<&str> for RichText {
    fn from(words: &str) -> Self {
        Self(vec![Inline::Words(plain(words))])
    }
}

impl From<&String> for RichText {
    fn from(words: &String) -> Self {
        words.as_str().into()
    }
}

impl From<String> for RichText {
    fn from(words: String) -> Self {
        words.as_str().into()
    }
}

impl From<Figure> for RichText {
    fn from(figure: Figure) -> Self {
        Self(vec![Inline::Figure(figure)])
    }
}

impl From<&Site> for RichText {
    fn from(site: &Site) -> Self {
        Self::site(site.function.as_ref().map(|_| wording::site(site)), site)
    }
}

impl<T: Into<Self>> From<Option<T>> for RichText {
    fn from(part: Option<T>) -> Self {
        part.map(Into::into).unwrap_or_default()
    }
}

pub struct Heading {
    pub title: RichText,
    pub level: HeadingLevel,
    /// What the figures below it rest on.
    pub basis: Option<Basis>,
    pub basis_is_detail: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum HeadingLevel {
    Major,
    Normal,
    /// It belongs to the paragraph before it.
    Minor,
}

impl Heading {
    pub fn new(title: impl Into<RichText>) -> Self {
        Self {
            title: title.into(),
            level: HeadingLevel::Normal,
            basis: None,
            basis_is_detail: false,
        }
    }

    pub fn level(self, level: HeadingLevel) -> Self {
        Self { level, ..self }
    }

    pub fn basis(self, basis: Option<Basis>) -> Self {
        Self { basis, ..self }
    }

    /// For figures whose marks say enough where room is short.
    pub fn basis_as_detail(self, basis: Option<Basis>) -> Self {
        Self {
            basis,
            basis_is_detail: true,
            ..self
        }
    }
}
