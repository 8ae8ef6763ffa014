//! Keeps the compiled objects that are committed in step with their source.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::workspace;

/// What decides the bytes of every such object.
const COMMON_FILES: [&str; 3] = ["kpx-common", ".cargo", "xtask/src/reproducible.rs"];

pub struct Committed {
    pub package: &'static str,
    pub target: &'static str,
    pub profile: &'static str,
    /// The task that builds them.
    pub task: &'static str,
    /// The file that says what they were last built from.
    pub provenance: &'static str,
    /// The objects, and the other files that decide their bytes.
    pub files: &'static [&'static str],
}

impl Committed {
    /// With `check` it writes nothing, and fails if it would have to.
    pub fn put(&self, sh: &Shell, name: &str, built: &[u8], check: bool) -> Result<()> {
        let path = workspace::root().join(name);
        if fs::read(&path).is_ok_and(|present| present == built) {
            eprintln!("{name} matches its source");
            return Ok(());
        }
        ensure!(
            !check,
            "{name} differs from its source; run `cargo xtask {}` and commit it",
            self.task
        );
        sh.write_file(path, built)?;
        eprintln!("Wrote {name} ({} bytes)", built.len());
        Ok(())
    }

    pub fn note_provenance(&self, sh: &Shell, linker: &str) -> Result<()> {
        Ok(sh.write_file(self.provenance, self.describe(sh, linker)?)?)
    }

    /// Compiling can take minutes, so `compare` runs only if the objects, or anything that they are made
    /// of, changed since they were last built.
    pub fn check(
        &self,
        sh: &Shell,
        linker: &str,
        compare: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let present = self.describe(sh, linker)?;
        if sh
            .read_file(self.provenance)
            .is_ok_and(|last| last == present)
        {
            return Ok(());
        }
        eprintln!(
            "{} is out of date; `cargo xtask {}` renews it",
            self.provenance, self.task
        );
        compare()
    }

    /// The tools, libraries and profile that make the objects, and the files' checksums.
    fn describe(&self, sh: &Shell, linker: &str) -> Result<String> {
        let Self {
            package, target, ..
        } = self;
        let mut lines = vec![cmd!(sh, "rustc --version").read()?, linker.to_owned()];
        let tree = cmd!(
            sh,
            "cargo tree --locked --package {package} --target {target} --prefix none"
        )
        .read()?;
        // What follows a version is this checkout's path, or a remark.
        let packages = tree.lines().filter_map(|line| line.split(" (").next());
        lines.extend(BTreeSet::from_iter(packages.map(str::to_owned)));
        let (manifest, own) = (
            sh.read_file("Cargo.toml")?,
            format!("profile.{}", self.profile),
        );
        let is_inherited =
            |table: &&str| table.starts_with(&own) || table.starts_with("profile.release");
        let profiles = manifest.split("\n[").filter(is_inherited);
        lines.extend(profiles.map(|table| format!("[{}", table.trim_end())));
        let files = workspace::files(sh, &[self.files, &COMMON_FILES].concat())?;
        lines.push(cmd!(sh, "sha256sum {files...}").read()?);
        Ok(lines.join("\n") + "\n")
    }
}
