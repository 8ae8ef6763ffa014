//! What a result says, apart from how it looks. The text, the page and `top` draw it.
//!
//! A block, a column or a row may be *detail*: a roomy view shows it, and a narrow one does not. Apart
//! from that, the report's text has two [`Length`]s.

pub mod bar;
pub mod marks;
pub mod names;
pub mod rich_text;
pub mod table;

use kpx_analysis::report::Symptom;
use maud::Markup;
use serde::Serialize;

use self::bar::{BarPart, Tint};
use self::rich_text::{Heading, LinkTarget, RichText};
use self::table::{FigureTable, TableBuilder};

pub struct Document {
    pub(crate) sections: Vec<Section>,
}

/// The text is short unless `--details` asks for all of it. The page and `top` are always full.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Length {
    Short,
    Full,
}

/// A document of one section.
impl From<Vec<Block>> for Document {
    fn from(blocks: Vec<Block>) -> Self {
        Self {
            sections: vec![Section::new("", "", blocks)],
        }
    }
}

/// One that has nothing to show is left out.
pub struct Section {
    /// Its anchor, to which findings link.
    pub id: &'static str,
    /// Its name in a list of the sections.
    pub label: &'static str,
    pub blocks: Vec<Block>,
}

impl Section {
    pub fn new(id: &'static str, label: &'static str, blocks: Vec<Block>) -> Self {
        Self { id, label, blocks }
    }
}

pub enum Block {
    Title {
        name: RichText,
        facts: Vec<RichText>,
    },
    Heading(Heading),
    /// It wraps only where the screen is too narrow.
    Line(Tone, RichText),
    /// Its later lines start under the end of the label.
    Paragraph {
        tone: Tone,
        label: String,
        text: RichText,
    },
    List(Vec<RichText>),
    Table(FigureTable),
    /// The parts of one whole.
    Bars(Vec<LabelledPart>),
    Findings(Vec<FindingItem>),
    /// What only the page can draw, and what stands for it elsewhere.
    Graphic {
        html: Markup,
        alternative: Vec<Block>,
    },
    Group(Layout, Vec<Block>),
    Detail(Vec<Block>),
    /// What only the short text has, or only the other views.
    Only(Length, Vec<Block>),
    /// An empty line, for views without margins.
    Gap,
}

impl Block {
    pub fn line(text: impl Into<RichText>) -> Self {
        Self::Line(Tone::Normal, text.into())
    }

    pub fn paragraph(text: impl Into<RichText>) -> Self {
        Self::labelled(Tone::Normal, "", text)
    }

    pub fn labelled(tone: Tone, label: &str, text: impl Into<RichText>) -> Self {
        Self::Paragraph {
            tone,
            label: label.to_owned(),
            text: text.into(),
        }
    }

    pub fn graphic(html: Markup) -> Self {
        Self::Graphic {
            html,
            alternative: Vec::new(),
        }
    }

    pub fn into_detail(self) -> Self {
        Self::Detail(vec![self])
    }

    pub fn only_in(self, length: Length) -> Self {
        Self::Only(length, vec![self])
    }

    /// As the short text has it.
    pub fn shortened(self) -> Self {
        let all = |blocks: Vec<Self>| Vec::from_iter(blocks.into_iter().map(Self::shortened));
        match self {
            Self::Only(Length::Short, blocks) => Self::Group(Layout::Stacked, all(blocks)),
            Self::Only(Length::Full, _) => Self::Detail(Vec::new()),
            Self::Group(layout, blocks) => Self::Group(layout, all(blocks)),
            Self::Graphic { html, alternative } => Self::Graphic {
                html,
                alternative: all(alternative),
            },
            other => other,
        }
    }
}

impl From<Heading> for Block {
    fn from(heading: Heading) -> Self {
        Self::Heading(heading)
    }
}

impl<T> From<TableBuilder<'_, T>> for Block {
    fn from(builder: TableBuilder<T>) -> Self {
        Self::Table(builder.build())
    }
}

#[derive(Clone, Copy)]
pub enum Tone {
    Normal,
    Hint,
    Warning,
    Verdict(Option<Tint>),
}

/// How a roomy view arranges a group. A narrow one puts its blocks one below the other.
#[derive(Clone, Copy)]
pub enum Layout {
    SideBySide,
    Stacked,
    /// In a frame, with an anchor.
    Card(&'static str),
}

pub struct LabelledPart {
    pub part: BarPart,
    pub remark: RichText,
    pub is_detail: bool,
}

pub struct FindingItem {
    pub title: &'static str,
    pub cost: RichText,
    pub message: RichText,
    pub advice: RichText,
    pub evidence: Vec<LinkTarget>,
    pub clue: Clue,
}

/// By this the page's `examples.js` finds an instance of a finding.
#[derive(Serialize)]
pub struct Clue {
    pub symptom: Symptom,
    pub ranks: Vec<u32>,
    /// As the flame graph and the timeline name them.
    pub function: Option<String>,
    pub caller: Option<String>,
}
