//! Prints a result in the format that was asked for.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use kpx_analysis::report::Report;
use kpx_render::{Document, Length, Screen};
use serde::Serialize;

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum FormatOrPage {
    Text,
    Json,
    Html,
}

impl FormatOrPage {
    /// For a result that is no page.
    pub fn printed(self) -> Format {
        match self {
            Self::Json => Format::Json,
            Self::Text | Self::Html => Format::Text,
        }
    }
}

#[derive(Clone, Copy, clap::Args)]
pub struct TextOptions {
    /// Print every section of the text report, and not just one screen
    #[arg(long)]
    details: bool,
}

pub fn wants_colour() -> bool {
    let variable = |name| std::env::var_os(name).unwrap_or_default();
    variable("NO_COLOR").is_empty() && variable("TERM") != "dumb"
}

fn screen(target: impl AsFd) -> Screen {
    let terminal = terminal_size::terminal_size_of(target);
    let asked = std::env::var("COLUMNS").ok().and_then(|it| it.parse().ok());
    Screen {
        width: (terminal.map(|(width, _)| width.0).or(asked)).filter(|&it| it > 0),
        is_styled: terminal.is_some() && wants_colour(),
    }
}

pub fn print<T: Serialize>(
    result: &T,
    format: Format,
    document: impl Fn(&T) -> Document,
    target: impl Write + AsFd,
) -> Result<()> {
    let text = match format {
        Format::Text => screen(&target).draw(&document(result)),
        Format::Json => serde_json::to_string_pretty(result)? + "\n",
    };
    write(&text, target)
}

/// To stdout, if there is no file.
pub fn print_report(
    report: &Report,
    format: Format,
    text: TextOptions,
    file: Option<File>,
) -> Result<()> {
    let length = match text.details {
        true => Length::Full,
        false => Length::Short,
    };
    let document = |report: &Report| kpx_render::report::document(report, length);
    match file {
        Some(file) => print(report, format, document, file),
        None => print(report, format, document, std::io::stdout().lock()),
    }
}

/// A reader that has seen enough, such as `head`, is no failure.
pub fn write(text: &str, mut target: impl Write) -> Result<()> {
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
