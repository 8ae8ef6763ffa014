//! Streams the records out of a recording, as far as its chunks are whole.

use std::io::Read;
use std::sync::mpsc;

use anyhow::{Result, bail, ensure};
use mcap::records::Record as McapRecord;
use mcap::sans_io::{LinearReadEvent, LinearReader, LinearReaderOptions};
use prost::Message;

use super::{Content, EVENT_CHANNEL, FORMAT, PROFILE, Record, SUMMARY_CHANNEL};

/// Far above any chunk that kpx writes.
const MAX_CHUNK_BYTES: usize = 256 << 20;
const FOREIGN: &str = "it is not a kpx recording; name a file that `kpx-trace -o` wrote";

/// Records cross from the decoding thread an interval at a time, as that is how they are analysed, or
/// when so many bytes of them have been decoded.
const MOST_BATCH_BYTES: usize = 16 << 20;

/// Passes each record to `take`, and returns whether the file is whole.
pub fn read(source: impl Read + Send, take: impl FnMut(Content)) -> Result<bool> {
    let (sender, batches) = mpsc::sync_channel(0);
    let decode_all = move || {
        let (mut batch, mut batch_bytes) = (Vec::new(), 0);
        let whole = decode(source, |record, bytes| {
            batch_bytes += bytes + size_of::<Content>();
            let is_due = batch_bytes >= MOST_BATCH_BYTES || matches!(record, Content::Progress(_));
            batch.push(record);
            if is_due {
                batch_bytes = 0;
                sender.send(std::mem::take(&mut batch)).ok();
            }
        });
        sender.send(batch).ok();
        whole
    };
    std::thread::scope(|scope| {
        let decoder = std::thread::Builder::new().spawn_scoped(scope, decode_all)?;
        batches.into_iter().flatten().for_each(take);
        decoder
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// `take` is also given each record's encoded size.
fn decode(mut source: impl Read, mut take: impl FnMut(Content, usize)) -> Result<bool> {
    let options = LinearReaderOptions::default()
        .with_prevalidate_chunk_crcs(true)
        .with_record_length_limit(MAX_CHUNK_BYTES);
    let mut reader = LinearReader::new_with_options(options);
    let (mut is_kpx, mut has_header) = (false, false);
    let whole = loop {
        let record = match reader.next_event() {
            None => break true,
            Some(Err(_)) => break false,
            Some(Ok(LinearReadEvent::ReadRequest(wanted))) => {
                let read = source.read(reader.insert(wanted))?;
                reader.notify_read(read);
                continue;
            }
            Some(Ok(LinearReadEvent::Record { opcode, data })) => mcap::parse_record(opcode, data),
        };
        match record {
            Err(_) => break false,
            Ok(McapRecord::Header(header)) => {
                ensure!(header.profile == PROFILE, FOREIGN);
                is_kpx = true;
            }
            Ok(McapRecord::Message { header, data })
                if [SUMMARY_CHANNEL, EVENT_CHANNEL].contains(&header.channel_id) =>
            {
                let Ok(record) = Record::decode(&*data) else {
                    break false;
                };
                if let Some(Content::Header(header)) = &record.content {
                    let version = &header.tracer_version;
                    ensure!(
                        header.format <= FORMAT,
                        "it has a newer format; read it with kpx {version} or later"
                    );
                    has_header = true;
                }
                if !has_header {
                    break false;
                }
                record
                    .content
                    .into_iter()
                    .for_each(|content| take(content, data.len()));
            }
            // Anything else outside a chunk is a chunk whose opcode was damaged.
            Ok(McapRecord::Schema { .. } | McapRecord::Channel(_) | McapRecord::Message { .. }) => {
            }
            Ok(McapRecord::DataEnd(_) | McapRecord::Footer(_)) => {}
            Ok(_) => break false,
        }
    };
    ensure!(is_kpx, FOREIGN);
    if !has_header {
        bail!("it is cut off or damaged before its first record; copy it again, or trace again");
    }
    Ok(whole)
}
