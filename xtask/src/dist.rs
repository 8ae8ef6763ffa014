//! The packages: a tarball with a static binary, and a .deb with a dynamic one.

use std::env::consts::ARCH;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::end_to_end::{self, EndToEndTests};
use crate::test_build::TestBuild;
use crate::{setup, workspace};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The tests that each installed binary has to pass.
const TRIALS: [&str; 5] = [
    "attach::",
    "launch::",
    "doctor::",
    "capabilities::",
    "through_ssh",
];

pub fn run(sh: &Shell, check: bool) -> Result<()> {
    setup::packages(sh, &["dpkg-dev"])?;
    let folder = workspace::target_dir().join("dist");
    sh.remove_path(&folder)?;
    sh.create_dir(&folder)?;
    let (tarball, deb) = (tarball(sh, &folder)?, deb(sh, &folder)?);
    if check {
        try_out(sh, &tarball, &deb)?;
    }
    println!("{}\n{}", tarball.display(), deb.display());
    Ok(())
}

/// Lays out `bin`, `lib` and `share`.
fn install(sh: &Shell, binary: &Path, prefix: &Path) -> Result<()> {
    let (installed, share) = (prefix.join("bin/kpx-trace"), prefix.join("share"));
    cmd!(sh, "install -D --strip {binary} {installed}").run()?;
    cmd!(sh, "{installed} manual {share}").run()?;
    // kpx keeps the recorder only where nobody else can write, which a temporary folder's mode may not promise.
    cmd!(sh, "install -d -m 755 {prefix}/lib/kpx").run()?;
    cmd!(sh, "{installed} env --dir {prefix}/lib/kpx")
        .ignore_stdout()
        .run()?;
    cmd!(
        sh,
        "install -D -m 644 -t {prefix}/lib/systemd/system packaging/kpx-watch.service"
    )
    .run()?;
    cmd!(
        sh,
        "install -D -m 644 -t {share}/kpx packaging/kpx-alerts.yml packaging/kpx-dashboard.json"
    )
    .run()?;
    let documents = sh.create_dir(share.join("doc/kpx"))?;
    cmd!(
        sh,
        "cp -r README.md LICENSE-APACHE LICENSE-MIT docs {documents}"
    )
    .run()?;
    Ok(cmd!(sh, "chmod -R u=rwX,go=rX {prefix}").run()?)
}

fn tarball(sh: &Shell, folder: &Path) -> Result<PathBuf> {
    let (name, work) = (format!("kpx-{VERSION}-{ARCH}"), sh.create_temp_dir()?);
    let (work, tarball) = (work.path(), folder.join(format!("{name}.tar.gz")));
    install(sh, &workspace::build_static(sh)?, &work.join(&name))?;
    cmd!(
        sh,
        "tar --owner=0 --group=0 --sort=name -C {work} -czf {tarball} {name}"
    )
    .run()?;
    Ok(tarball)
}

fn deb(sh: &Shell, folder: &Path) -> Result<PathBuf> {
    let work = sh.create_temp_dir()?;
    install(
        sh,
        &workspace::build_release(sh)?,
        &work.path().join("root/usr"),
    )?;
    let maintainer = cmd!(sh, "git log -1").arg("--format=%an <%ae>").read()?;
    let architecture = cmd!(sh, "dpkg --print-architecture").read()?;
    let _inside = sh.push_dir(work.path());
    cmd!(sh, "gzip -9nr root/usr/share/man").run()?;
    // Debian's zsh looks in another folder than upstream's.
    cmd!(
        sh,
        "mv root/usr/share/zsh/site-functions root/usr/share/zsh/vendor-completions"
    )
    .run()?;
    cmd!(
        sh,
        "cp root/usr/share/doc/kpx/LICENSE-MIT root/usr/share/doc/kpx/copyright"
    )
    .run()?;
    // dpkg-shlibdeps works only in a source package.
    sh.write_file("debian/control", "Source: kpx\n")?;
    let found = cmd!(sh, "dpkg-shlibdeps -O root/usr/bin/kpx-trace").read()?;
    let (_, depends) = found
        .split_once('=')
        .context("dpkg-shlibdeps found no library")?;
    let control = format!(
        "Package: kpx\nVersion: {VERSION}\nArchitecture: {architecture}\nMaintainer: {maintainer}\n\
         Depends: {depends}\nSuggests: debuginfod, libopen-trace-format2-10\nSection: devel\nPriority: optional\n\
         Description: profiler that attaches to running MPI, OpenMP and threaded programs\n \
         It says where the parallel time goes and why, within an overhead budget.\n"
    );
    sh.write_file("root/DEBIAN/control", control)?;
    cmd!(sh, "chmod 755 root root/DEBIAN").run()?;
    let deb = folder.join(format!("kpx_{VERSION}_{architecture}.deb"));
    cmd!(sh, "dpkg-deb --root-owner-group --build root {deb}")
        .ignore_stdout()
        .run()?;
    Ok(deb)
}

/// Unpacks each package, and has Cargo install the last commit, outside the checkout.
fn try_out(sh: &Shell, tarball: &Path, deb: &Path) -> Result<()> {
    let work = sh.create_temp_dir()?;
    let (url, target) = (
        format!("file://{}", workspace::root().display()),
        workspace::target_dir(),
    );
    {
        let _outside = sh.push_dir(work.path());
        cmd!(
            sh,
            "tar --one-top-level=tarball --strip-components=1 -xf {tarball}"
        )
        .run()?;
        cmd!(sh, "dpkg-deb --extract {deb} deb").run()?;
        cmd!(
            sh,
            "cargo install --locked --git {url} kpx-user --root cargo --target-dir {target}"
        )
        .run()?;
    }
    setup::packages_listed_in(sh, end_to_end::PACKAGES)?;
    let executable = TestBuild::with_release_libraries(sh)?.end_to_end_tests(sh)?;
    let tools = end_to_end::install_tools(sh, false)?;
    for prefix in ["tarball", "deb/usr", "cargo"] {
        let tests = EndToEndTests {
            executable: &executable,
            kpx_trace: &work.path().join(prefix).join("bin/kpx-trace"),
            tools: &tools,
        };
        tests.run_matching(sh, &TRIALS)?;
    }
    Ok(())
}
