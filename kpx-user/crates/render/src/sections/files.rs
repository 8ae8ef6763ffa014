//! The job's files, and the lines that use them.

use kpx_analysis::figure::files::FileFigures;
use kpx_analysis::figure::{Figure, ReportPart};
use kpx_analysis::files::{File, FileSite};
use kpx_records::wording::{self, short_path};

use super::blocked::site_or_unknown;
use crate::document::Section;
use crate::document::rich_text::{Heading, HeadingLevel, RichText};
use crate::document::table::{BRIEF_ROWS, TableBuilder, TableCell, figure_or_dash};
use crate::inputs::SectionInputs;

const PATH_LETTERS: usize = 32;
/// A file with less of the window, and fewer bytes, is detail.
const LEAST_BRIEF: f64 = 0.005;
const LEAST_BRIEF_BYTES: u64 = 1 << 20;

fn name(file: &File) -> RichText {
    let Some(path) = &file.path else {
        return "no name".into();
    };
    let many = file
        .files
        .filter(|&it| it > 1)
        .map(|it| format!(" ×{}", wording::count(it)));
    RichText::code(
        &(short_path(path, PATH_LETTERS) + &many.unwrap_or_default()),
        Some(path),
    )
}

fn amount(figure: Figure) -> TableCell {
    figure_or_dash(figure, figure.value == 0.0)
}

fn interface(site: &FileSite) -> &'static str {
    match site.through {
        "posix" => "POSIX",
        "mpi_io" => "MPI-IO",
        other => other,
    }
}

pub fn section(SectionInputs { report, .. }: SectionInputs) -> Option<Section> {
    let all = report.files.as_ref().filter(|it| !it.is_empty())?;
    let is_long = |time_s: f64| time_s > LEAST_BRIEF * report.elapsed_s;
    let figures = |it: &File| FileFigures::of(&it.totals, it.exact);
    let files = TableBuilder::new(all)
        .heading(
            Heading::new("Files, summed over the ranks").basis(ReportPart::Files.basis(report)),
        )
        .brief_if(|it| {
            is_long(it.totals.time_s)
                || it.totals.bytes_read.max(it.totals.bytes_written) >= LEAST_BRIEF_BYTES
        })
        .brief_top(BRIEF_ROWS, "dearest")
        .left("file", |it| name(it))
        .left("ranks", |it| {
            wording::ranks_text(&it.ranks)
                .split_once(' ')
                .unwrap_or_default()
                .1
                .to_owned()
        })
        .detail()
        .right("time", |it| amount(figures(it).time))
        .right("reads", |it| amount(figures(it).reads))
        .right("read", |it| amount(figures(it).read))
        .right("writes", |it| amount(figures(it).writes))
        .right("written", |it| amount(figures(it).written))
        .right("opens", |it| amount(figures(it).opens))
        .right("syncs", |it| amount(figures(it).syncs))
        .right("mapped", |it| amount(figures(it).mapped))
        .detail();
    let mut sites = Vec::from_iter(
        all.iter()
            .flat_map(|file| file.sites.iter().map(move |it| (file, it))),
    );
    sites.retain(|it| it.1.totals.time_s > 0.0);
    sites.sort_by(|a, b| b.1.totals.time_s.total_cmp(&a.1.totals.time_s));
    let sites = TableBuilder::new(sites)
        .heading(Heading::new("The lines that use them").level(HeadingLevel::Minor))
        .brief_if(|it| is_long(it.1.totals.time_s))
        .brief_top(BRIEF_ROWS, "dearest")
        .left("file", |it| name(it.0))
        .left("used in", |it| site_or_unknown(Some(&it.1.site)))
        .left("through", |it| interface(it.1))
        .right("time", |it| FileFigures::of(&it.1.totals, it.0.exact).time);
    Some(Section::new(
        "files",
        "Files",
        vec![files.into(), sites.into()],
    ))
}
