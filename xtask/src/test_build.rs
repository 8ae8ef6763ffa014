//! The workspace as the tests build it: its own crates unoptimised, with assertions, and through clippy.
//!
//! Compiling is half of a fresh run. `cargo clippy`, `cargo test` and `cargo build --release` would
//! each go through all the libraries, so here one build serves the first two and can borrow the third's.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::{setup, workspace};

const OWN_CRATES: &str = r#"opt-level = 0
debug-assertions = true
overflow-checks = true
incremental = true
codegen-units = 16
"#;

/// The largest libraries that the release build cannot lend: only tests use them, or, as with aya,
/// the tests turn on a feature below them. Optimising them takes longer than it saves.
const TEST_LIBRARIES: [&str; 7] = [
    "aya",
    "insta",
    "proptest",
    "prost-reflect",
    "prost-types",
    "regex-syntax",
    "similar",
];

pub struct TestBuild {
    /// The file that changes the release profile for our own crates, if its libraries are borrowed.
    overrides: Option<PathBuf>,
}

impl TestBuild {
    pub fn with_release_libraries(sh: &Shell) -> Result<Self> {
        setup::cargo_component(sh, "clippy", "clippy")?;
        let members = cmd!(
            sh,
            "cargo tree --locked --workspace --depth 0 --prefix none"
        )
        .read()?;
        // The profile's other keys would reach the libraries too.
        let names = members.lines().filter_map(|line| line.split_once(' '));
        let own = names.map(|(name, _)| (name, OWN_CRATES));
        let packages = own.chain(TEST_LIBRARIES.map(|name| (name, "opt-level = 0\n")));
        let tables =
            packages.map(|(name, keys)| format!("[profile.release.package.{name}]\n{keys}"));
        let overrides = folder().join("overrides.toml");
        sh.write_file(&overrides, tables.collect::<String>())?;
        Ok(Self {
            overrides: Some(overrides),
        })
    }

    /// Borrows the libraries if there is a release build. Otherwise unoptimised ones are sooner made.
    pub fn soonest(sh: &Shell) -> Result<Self> {
        if workspace::release_binary().exists() {
            return Self::with_release_libraries(sh);
        }
        setup::cargo_component(sh, "clippy", "clippy")?;
        Ok(Self { overrides: None })
    }

    pub fn cargo<'a>(&self, sh: &'a Shell, subcommand: &str) -> Cmd<'a> {
        // Cargo compiles some libraries again for any other choice of packages or features.
        let cargo = cmd!(sh, "cargo {subcommand} --locked --workspace --all-features")
            .env("RUSTC_WORKSPACE_WRAPPER", "clippy-driver")
            // This `kpx-trace` must not take the place of the one that is measured.
            .env("CARGO_BUILD_BUILD_DIR", workspace::target_dir())
            .env("CARGO_TARGET_DIR", folder());
        match &self.overrides {
            Some(file) => cargo.args(["--release", "--config"]).arg(file),
            None => cargo,
        }
    }

    fn build_command<'a>(&self, sh: &'a Shell) -> Cmd<'a> {
        let build = self.cargo(sh, "build");
        build.args(["--quiet", "--lib", "--bins", "--tests"])
    }

    pub fn compile(&self, sh: &Shell) -> Result<()> {
        Ok(self.build_command(sh).run()?)
    }

    /// Cargo repeats the warnings of the build. Denying them there would keep the tests from running.
    pub fn deny_warnings(&self, sh: &Shell) -> Result<()> {
        let messages = self.build_command(sh).arg("--message-format=json").read()?;
        let warnings = messages.matches(r#"{"reason":"compiler-message""#).count();
        ensure!(warnings == 0, "the build gave {warnings} warnings");
        Ok(())
    }

    /// Builds only the end-to-end tests, and says where their executable is.
    pub fn end_to_end_tests(&self, sh: &Shell) -> Result<PathBuf> {
        let options = [
            "--quiet",
            "--test=e2e",
            "--message-format=json-render-diagnostics",
        ];
        let messages = self.cargo(sh, "build").args(options).read()?;
        let path = messages
            .rsplit_once(r#""executable":""#)
            .and_then(|it| it.1.split('"').next());
        Ok(path.context("Cargo named no executable")?.into())
    }

    pub fn unoptimised_binary(&self) -> PathBuf {
        folder().join(match self.overrides {
            Some(_) => "release/kpx-trace",
            None => "debug/kpx-trace",
        })
    }
}

fn folder() -> PathBuf {
    workspace::target_dir().join("tested")
}
