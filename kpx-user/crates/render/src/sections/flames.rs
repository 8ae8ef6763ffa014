//! The flame graphs, with the outermost caller on top.

use kpx_analysis::figure::ReportPart;
use kpx_analysis::flames::FrameKind;
use maud::html;

use crate::document::{Block, Section};
use crate::html::flame::{HELP, graph, tint};
use crate::html::widgets::legend;
use crate::inputs::SectionInputs;

pub fn section(SectionInputs { report, page }: SectionInputs) -> Option<Section> {
    let mut graphs = vec![
        ("on-cpu", "On a CPU", &page?.flames.on_cpu),
        (
            "off-cpu",
            "Off the CPU, working threads",
            &page?.flames.off_cpu,
        ),
    ];
    graphs.retain(|it| it.2.0[0].total_s > 0.0);
    graphs.first()?;
    let keys = [
        (FrameKind::Program, "the program"),
        (FrameKind::System, "system libraries"),
        (FrameKind::Mpi, "MPI"),
        (FrameKind::OpenMp, "OpenMP"),
        (FrameKind::Remark, "why it waited"),
    ];
    let graphic = Block::graphic(html! {
        (legend(keys.map(|(kind, name)| (tint(kind), name))))
        @for (id, title, tree) in graphs { (graph(id, title, (tree, 1.0), None, ReportPart::Functions.basis(report))) }
        p.hint.scripted { (HELP) }
    });
    Some(Section::new("flames", "Flame graphs", vec![graphic]))
}
