//! Each language's formatter and linter, with warnings denied.

use std::fs;
use std::path::Path;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{setup, workspace};

pub fn rustfmt(sh: &Shell) -> Result<()> {
    setup::cargo_component(sh, "fmt", "rustfmt")?;
    let programs = workspace::files(sh, &["tests/programs/*.rs", "fuzz/*.rs"])?;
    cmd!(sh, "rustfmt --edition=2024 --check {programs...}").run()?;
    Ok(cmd!(sh, "cargo fmt --all --check").run()?)
}

/// The Rust programs that the tests trace, which are no part of the workspace.
pub fn clippy_on_programs(sh: &Shell) -> Result<()> {
    for program in workspace::files(sh, &["tests/programs/*.rs"])? {
        let folder = workspace::target_dir();
        cmd!(
            sh,
            "clippy-driver --edition=2024 -Dwarnings --emit=metadata --out-dir {folder} {program}"
        )
        .run()?;
    }
    Ok(())
}

pub fn python(sh: &Shell) -> Result<()> {
    let mut files = workspace::files(sh, &["*.py"])?;
    if !files.is_empty() {
        let pyflakes = if setup::on_path("pyflakes3") {
            "pyflakes3"
        } else {
            "pyflakes"
        };
        cmd!(sh, "{pyflakes}").args(&files).run()?;
    }
    files.retain(|file| !file.starts_with("tests/"));
    if !files.is_empty() {
        setup::packages(sh, &["mypy"])?;
        let cache = workspace::target_dir().join("mypy");
        cmd!(sh, "mypy --strict --cache-dir {cache} {files...}").run()?;
    }
    Ok(())
}

pub fn javascript(sh: &Shell) -> Result<()> {
    let tools = [
        "eslint@9.39.1",
        "@eslint/js@9.39.1",
        "prettier@3.6.2",
        "typescript@5.9.3",
    ];
    let (prefix, files) = (
        setup::npm_prefix(sh, &tools)?,
        workspace::files(sh, &["*.js"])?,
    );
    let [eslint, prettier, tsc] =
        ["eslint", "prettier", "tsc"].map(|it| prefix.join("node_modules/.bin").join(it));
    cmd!(sh, "{prettier} --print-width 130 --check")
        .args(&files)
        .run()?;
    // Its import is resolved from where it lies.
    let settings = prefix.join("eslint.config.mjs");
    sh.copy_file("xtask/eslint.config.mjs", &settings)?;
    cmd!(sh, "{eslint} --max-warnings 0 --config {settings}")
        .args(&files)
        .run()?;
    let modules = [
        "--target",
        "es2022",
        "--module",
        "es2022",
        "--moduleDetection",
        "force",
    ];
    Ok(cmd!(
        sh,
        "{tsc} --noEmit --checkJs --strict {modules...} {files...}"
    )
    .run()?)
}

pub fn shell(sh: &Shell) -> Result<()> {
    let mut files = workspace::files(sh, &[])?;
    files.retain(|file| file.ends_with(".sh") || starts_a_shell(&sh.current_dir().join(file)));
    Ok(cmd!(sh, "shellcheck {files...}").run()?)
}

/// The programs that no test builds. The tests build theirs with the same warnings denied.
pub fn c(sh: &Shell) -> Result<()> {
    let mpicc = setup::open_mpi_tool("mpicc");
    for file in workspace::files(sh, &["demo/*.c", "bench/*.c", "fuzz/*.c", "kpx-user/*.c"])? {
        let flags = [
            "-O2",
            "-Wall",
            "-Wextra",
            "-Werror",
            "-fopenmp",
            "-Itests/programs",
        ];
        cmd!(sh, "{mpicc} {flags...} -S {file} -o -")
            .quiet()
            .ignore_stdout()
            .run()?;
    }
    Ok(())
}

fn starts_a_shell(file: &Path) -> bool {
    let text = fs::read_to_string(file).unwrap_or_default();
    let first_line = text.lines().next().unwrap_or_default();
    first_line.starts_with("#!")
        && first_line
            .split([' ', '/'])
            .any(|word| ["sh", "bash"].contains(&word))
}
