//! Results as text, as a page and as a live view, and the exports. No metric is computed here.
//!
//! A result becomes a [`Document`], which `text`, `html` and `top` draw without knowing what it is
//! about. The report's document is made of the `sections`.

pub mod calibration;
pub mod compare;
pub mod doctor;
mod document;
pub mod export;
mod html;
mod inputs;
pub mod jobs;
pub mod live;
pub mod predict;
pub mod predict_ranks;
pub mod report;
mod sections;
mod short;
pub mod stuck;
#[cfg(test)]
mod tests;
mod text;
pub mod top;

pub use document::{Document, Length};
pub use inputs::{MOST_SOURCE_FILES, PageInputs, SourceText};
pub use text::Screen;
