//! The waits do not depend on the hosts' clocks. The test hosts share one, so a recording is
//! rewritten, through the schema that it carries, as a host with another clock would have made it.

use std::fs::{self, File};
use std::path::Path;

use kpx_tests::{Cluster, Json, Mpi, Report, assert_near};
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, ReflectMessage, Value};

use crate::cluster::{BOTH, attach, report_of};

const OFFSET_NS: u64 = 5_000_000_000;
const NS_PER_DRIFTED_NS: u64 = 20_000;
/// The fields that hold a time, apart from those in steps.
const TIMES: [&str; 15] = [
    "Header.start_ns",
    "Header.start_unix_ns",
    "Interval.from_ns",
    "Interval.to_ns",
    "Mark.time_ns",
    "Coverage.time_ns",
    "Progress.time_ns",
    "CpuTimes.time_ns",
    "Calls.start_ns",
    "Absence.from_ns",
    "Underway.start_ns",
    "Birth.from_ns",
    "Birth.to_ns",
    "Clock.asked_ns",
    "Clock.answered_ns",
];
const STEPS: [&str; 3] = [
    "Calls.gap_ns",
    "Calls.duration_ns",
    "Timeline.sample_gap_ns",
];

fn skew(message: &mut DynamicMessage) {
    let owner = message.descriptor().name().to_owned();
    for (field, value) in message.fields_mut() {
        let name = format!("{owner}.{}", field.name());
        let values = match value {
            Value::List(values) => values.as_mut_slice(),
            single => std::slice::from_mut(single),
        };
        for (place, value) in values.iter_mut().enumerate() {
            let is_time = TIMES.contains(&name.as_str()) || name == STEPS[2] && place == 0;
            match value {
                Value::Message(inner) => skew(inner),
                Value::U64(ns) if is_time => *ns += OFFSET_NS + *ns / NS_PER_DRIFTED_NS,
                Value::U64(ns) if STEPS.contains(&name.as_str()) => {
                    *ns += (*ns + NS_PER_DRIFTED_NS / 2) / NS_PER_DRIFTED_NS
                }
                _ => {}
            }
        }
    }
}

fn rewrite(path: &Path) -> anyhow::Result<()> {
    let bytes = fs::read(path)?;
    let mut writer = mcap::WriteOptions::new()
        .profile("kpx")
        .emit_summary_records(false)
        .emit_summary_offsets(false)
        .emit_message_indexes(false)
        .create(File::create(path)?)?;
    let mut descriptor = None;
    for message in mcap::MessageStream::new(&bytes)? {
        let message = message?;
        let descriptor = descriptor.get_or_insert_with(|| {
            let schema = message.channel.schema.as_ref().expect("a schema");
            let pool = DescriptorPool::decode(&*schema.data).expect("descriptors");
            pool.get_message_by_name(&schema.name)
                .expect("the record's type")
        });
        let mut record = DynamicMessage::decode(descriptor.clone(), &*message.data)?;
        skew(&mut record);
        writer.write(&mcap::Message {
            data: record.encode_to_vec().into(),
            ..message
        })?;
    }
    writer.finish()?;
    Ok(())
}

#[test]
fn an_offset_of_five_seconds_and_a_drift_leave_the_waits_as_they_are() {
    let cluster = Cluster::with_sshd();
    let mut job = cluster.start_job(&Mpi::open_mpi().build("late.c"), &["late_sender", "100000"]);
    job.stage.open("start");
    job.reach("running");
    let before = report_of(attach(
        &cluster,
        &job,
        &[BOTH, ["--name", "late"], ["-d", "5s"]].concat(),
    ));
    rewrite(&job.stage.path("run/n02.kpx")).unwrap();
    let after = Report::of_recording(&job.stage.path("run"));
    let wait_s = |report: &Report| {
        crate::checks::costliest(&report["wait_states"], "late_sender")["time_s"].number()
    };
    assert!(wait_s(&before) > 3.0);
    assert_near(
        "the wait",
        wait_s(&after),
        wait_s(&before),
        0.02 * wait_s(&before),
    );
    assert_near("the window", after.elapsed(), before.elapsed(), 0.001);
    assert_eq!(after["complete"], true);
}
