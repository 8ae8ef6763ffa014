//! Prints a result in the format that was asked for.

use std::io::{ErrorKind, Write};

use anyhow::{Context, Result};
use serde::Serialize;

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

pub fn print<T: Serialize>(
    result: &T,
    format: Format,
    as_text: impl Fn(&T) -> String,
    mut target: impl Write,
) -> Result<()> {
    let text = match format {
        Format::Text => as_text(result),
        Format::Json => serde_json::to_string_pretty(result)? + "\n",
    };
    match target
        .write_all(text.as_bytes())
        .and_then(|()| target.flush())
    {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => {
            written.context("cannot write the report; free some space, or send it elsewhere")
        }
    }
}
