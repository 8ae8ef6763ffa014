//! The records of `kpx-user/proto/recording.proto`, the MCAP file that holds them, and the few
//! other things that capture, analysis and rendering all speak of.

pub mod calls;
mod container;
mod content;
mod decode;
mod encode;
pub mod file_names;
mod file_sink;
pub mod host_check;
pub mod library;
mod limits;
pub mod memory;
pub mod merge;
pub mod observation;
pub mod parallel;
mod prefetch;
pub mod purpose;
mod reader;
mod sink;
pub mod site;
pub mod wording;
mod writer;

pub use file_sink::{FileSink, WriteOutcome, WriterThread};
pub use prefetch::prefetch;
pub use reader::{Reader, read};
pub use records::record::Content;
pub use records::*;
pub use sink::RecordSink;
pub use writer::Writer;

/// A sample of a watched job refers to one of the last so many frames, as `watch` remembers no more.
pub const WATCHED_FRAMES: u32 = 100_000;

mod records {
    include!(concat!(env!("OUT_DIR"), "/kpx.rs"));
}

/// Raised when an older reader would misread a new file.
pub const FORMAT: u32 = 1;
/// Names a kpx recording in MCAP's header.
const PROFILE: &str = "kpx";
/// The channel of everything but single events, which have their own so that they can be skipped.
const SUMMARY_CHANNEL: u16 = 1;
const EVENT_CHANNEL: u16 = 2;

/// A peer or tag column's values that are not ranks or tags.
pub const ANY: i32 = -1;
pub const NO_PEER: i32 = -2;
pub const UNKNOWN_PEER: i32 = -3;

#[cfg(test)]
mod tests {
    use super::*;

    fn recording(format: u32) -> (Vec<Content>, Vec<u8>) {
        let mut records = vec![Content::Header(Header {
            format,
            ..Header::default()
        })];
        records.extend((0..3).map(|n| {
            Content::Warning(Warning {
                text: format!("warning {n}"),
            })
        }));
        let mut bytes = Vec::new();
        let mut writer = Writer::new(&mut bytes).unwrap();
        for record in &records {
            writer.write(record.clone(), 0).unwrap();
            writer.flush().unwrap();
        }
        writer.finish().unwrap();
        (records, bytes)
    }

    fn read_all(bytes: &[u8]) -> anyhow::Result<Vec<Content>> {
        let mut records = Vec::new();
        read(bytes, |record| records.push(record))?;
        Ok(records)
    }

    #[test]
    fn a_file_cut_at_any_byte_gives_a_prefix_of_its_records() {
        let (records, bytes) = recording(FORMAT);
        let mut longest = 0;
        for length in 0..=bytes.len() {
            let read = read_all(&bytes[..length]).unwrap_or_default();
            assert_eq!(read, records[..read.len()]);
            assert!(read.len() >= longest);
            longest = read.len();
        }
        assert_eq!(longest, records.len());
    }

    #[test]
    fn a_flipped_bit_is_noticed_and_never_changes_a_record() {
        let (records, bytes) = recording(FORMAT);
        // The schema takes all but the last bytes, and one flip a byte does for it.
        let flips = (0..bytes.len()).flat_map(|at| (0..8).map(move |bit| (at, bit)));
        for (position, bit) in flips.filter(|&(at, bit)| at % 8 == bit || at + 500 > bytes.len()) {
            let (mut damaged, mut found) = (bytes.clone(), Vec::new());
            damaged[position] ^= 1 << bit;
            let is_whole = read(&*damaged, |record| found.push(record));
            assert!(
                !is_whole.unwrap_or(false),
                "byte {position} of {}",
                bytes.len()
            );
            found.retain(|it| !matches!(it, Content::Warning(it) if it.text.contains("limit")));
            assert_eq!(found, records[..found.len()], "byte {position}");
        }
    }

    #[test]
    fn a_later_format_is_refused() {
        let error = read_all(&recording(FORMAT + 1).1).unwrap_err();
        assert!(error.to_string().contains("newer"), "{error}");
    }
}
