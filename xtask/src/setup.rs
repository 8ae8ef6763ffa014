//! Installs what a task needs and the machine lacks, and says so.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;
use xshell::{Cmd, Shell, cmd};

use crate::workspace;

/// The linker reads rustc's bitcode, so this follows the LLVM of the workspace's `rust-version`.
pub const LLVM: &str = "22";
pub const BPF_LINKER: &str = "0.13.0";
const GUEST_KERNEL: &str = "linux-image-cloud-amd64";

/// The words that run as root the variables and the command that follow them.
fn root_prefix() -> &'static [&'static str] {
    if geteuid().is_root() {
        &["env"]
    } else {
        &["sudo", "env"]
    }
}

pub fn as_root(sh: &Shell) -> Cmd<'_> {
    let prefix = root_prefix();
    sh.cmd(prefix[0]).args(&prefix[1..])
}

/// Cargo's options to build as this user, and run the result as root with these variables.
pub fn cargo_runs_as_root(variables: &[(&str, OsString)]) -> [String; 2] {
    let prefix = root_prefix().iter().map(ToString::to_string);
    let settings = variables
        .iter()
        .map(|(name, value)| format!("{name}={}", value.display()));
    let runner: Vec<String> = prefix.chain(settings).collect();
    [
        "--config".into(),
        format!("target.'cfg(unix)'.runner={runner:?}"),
    ]
}

/// Debian adds a suffix, as the plain name may be MPICH's.
pub fn open_mpi_tool(name: &str) -> String {
    let debian = format!("{name}.openmpi");
    if on_path(&debian) {
        debian
    } else {
        name.into()
    }
}

pub fn on_path(program: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).any(|folder| folder.join(program).is_file())
}

/// Installs those of these Debian packages that are missing. Other systems get their names.
pub fn packages(sh: &Shell, wanted: &[&str]) -> Result<()> {
    if !on_path("apt-get") {
        eprintln!("This needs what Debian packages as: {}", wanted.join(" "));
        return Ok(());
    }
    let mut missing = wanted.to_vec();
    missing.retain(|package| !is_installed(sh, package));
    if missing.is_empty() {
        return Ok(());
    }
    let names = missing.join(" ");
    eprintln!("Installing Debian packages: {names}");
    update_package_lists(sh);
    let install = apt_get(as_root(sh)).args(["install", "--yes", "--no-install-recommends"]);
    install
        .args(missing)
        .run()
        .with_context(|| format!("cannot install {names}"))
}

fn apt_get(env: Cmd<'_>) -> Cmd<'_> {
    env.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"])
        .args(["-o", "DPkg::Lock::Timeout=300", "-o", "Acquire::Retries=3"])
}

/// One unreachable source fails the update, though the others may have all that we need.
fn update_package_lists(sh: &Shell) {
    if let Err(error) = apt_get(as_root(sh)).arg("update").run() {
        eprintln!("warning: {error}");
    }
}

/// Unpacks Debian's kernel into the cache. Installing it would alter the host's boot.
pub fn guest_kernel(sh: &Shell) -> Result<()> {
    let cache = sh.create_dir(workspace::cache_dir()?)?;
    let kernel = cache.join("guest-vmlinuz");
    if kernel.is_file() {
        return Ok(());
    }
    ensure!(
        on_path("apt-get"),
        "cannot fetch Debian's kernel without apt-get; name another in KPX_GUEST_KERNEL"
    );
    eprintln!("Fetching Debian's kernel into {}", cache.display());
    update_package_lists(sh);
    let needs = cmd!(sh, "env LC_ALL=C apt-cache depends {GUEST_KERNEL}").read()?;
    let package = (needs.lines())
        .find_map(|line| line.trim().strip_prefix("Depends: "))
        .with_context(|| format!("apt does not know {GUEST_KERNEL}"))?;
    let release = package.trim_start_matches("linux-image-");
    unpack(
        sh,
        &[package],
        &[(&format!("boot/vmlinuz-{release}"), kernel)],
    )
}

/// The same for Prometheus, which would start a server on every address. Gives the folder of its programs.
pub fn prometheus(sh: &Shell) -> Result<PathBuf> {
    let folder = sh.create_dir(workspace::cache_dir()?.join("prometheus"))?;
    if !folder.join("promtool").is_file() {
        eprintln!("Fetching Debian's Prometheus into {}", folder.display());
        let files = [
            ("usr/bin/prometheus", folder.join("prometheus")),
            ("usr/bin/promtool", folder.join("promtool")),
        ];
        // Later releases of Debian have a package for each.
        let has_two = cmd!(sh, "apt-cache show promtool")
            .ignore_stderr()
            .read()
            .is_ok_and(|it| !it.is_empty());
        unpack(
            sh,
            &["prometheus", "promtool"][..=usize::from(has_two)],
            &files,
        )?;
    }
    Ok(folder)
}

/// Takes files out of Debian's packages, each to its place.
fn unpack(sh: &Shell, packages: &[&str], files: &[(&str, PathBuf)]) -> Result<()> {
    let work = workspace::cache_dir()?.join("unpacking");
    sh.remove_path(&work)?;
    let _inside = sh.push_dir(sh.create_dir(&work)?);
    apt_get(sh.cmd("env"))
        .arg("download")
        .args(packages)
        .run()?;
    for archive in sh.read_dir(".")? {
        cmd!(sh, "dpkg-deb --extract {archive} .").run()?;
    }
    for (file, place) in files {
        std::fs::rename(work.join(file), place)?;
    }
    Ok(sh.remove_path(&work)?)
}

pub fn packages_listed_in(sh: &Shell, file: &str) -> Result<()> {
    packages(
        sh,
        &sh.read_file(file)?.split_whitespace().collect::<Vec<_>>(),
    )
}

fn is_installed(sh: &Shell, package: &str) -> bool {
    cmd!(sh, "dpkg-query --show --showformat")
        .args(["${db:Status-Status}\n", package])
        .ignore_stderr()
        .read()
        .is_ok_and(|states| states.lines().any(|state| state == "installed"))
}

pub fn cargo_component(sh: &Shell, subcommand: &str, component: &str) -> Result<()> {
    if cmd!(sh, "cargo {subcommand} --version")
        .ignore_stderr()
        .read()
        .is_err()
    {
        eprintln!("Installing {component}");
        cmd!(sh, "rustup component add {component}").run()?;
    }
    Ok(())
}

/// A Python with what the tests' checkers import.
pub fn test_python(sh: &Shell) -> Result<PathBuf> {
    let folder = workspace::cache_dir()?.join("python");
    let python = folder.join("bin/python");
    if !folder.join("bin/pip").exists() {
        packages(sh, &["python3-venv"])?;
        eprintln!("Installing Python packages in {}", folder.display());
        cmd!(sh, "python3 -m venv {folder}").run()?;
    }
    let quietly = ["--quiet", "--no-compile", "--disable-pip-version-check"];
    cmd!(
        sh,
        "{python} -m pip install {quietly...} -r tests/python-packages.txt"
    )
    .run()?;
    Ok(python)
}

/// A folder with these npm packages, each given as `name@version`.
pub fn npm_prefix(sh: &Shell, wanted: &[&str]) -> Result<PathBuf> {
    let prefix = workspace::cache_dir()?.join("npm");
    if !on_path("npm") {
        packages(sh, &["npm"])?;
    }
    let quietly = ["--silent", "--no-audit", "--no-fund", "--ignore-scripts"];
    cmd!(sh, "npm install {quietly...} --prefix {prefix} {wanted...}").run()?;
    Ok(prefix)
}

/// Creates a conda-forge environment under the cache, unless an earlier run completed it.
pub fn conda_prefix(sh: &Shell, folder: &str, package: &str) -> Result<PathBuf> {
    let prefix = workspace::cache_dir()?.join(folder);
    let name = package.split_once('=').map_or(package, |(name, _)| name);
    let records = sh.read_dir(prefix.join("conda-meta")).unwrap_or_default();
    let mut records = records.iter().filter_map(|path| path.file_name()?.to_str());
    if records.any(|record| record.rsplitn(3, '-').nth(2) == Some(name)) {
        return Ok(prefix);
    }
    ensure!(
        on_path("micromamba"),
        "cannot fetch conda-forge's {package}; install micromamba"
    );
    eprintln!("Installing conda-forge's {package} in {}", prefix.display());
    sh.remove_path(&prefix)?;
    cmd!(sh, "micromamba create --yes --quiet --prefix {prefix}")
        .args(["--override-channels", "--channel", "conda-forge", package])
        .run()?;
    Ok(prefix)
}

/// Debian's folder for LLVM's tools. Elsewhere it is empty, which leaves them to `PATH`.
pub fn llvm_bin() -> PathBuf {
    let debian = PathBuf::from(format!("/usr/lib/llvm-{LLVM}/bin"));
    if debian.is_dir() {
        debian
    } else {
        PathBuf::new()
    }
}

pub fn bpf_linker(sh: &Shell) -> Result<PathBuf> {
    packages(
        sh,
        &[&format!("llvm-{LLVM}-dev"), &format!("libpolly-{LLVM}-dev")],
    )?;
    let cache = workspace::cache_dir()?;
    let linker = cache.join("bin/bpf-linker");
    let version = cmd!(sh, "{linker} --version").ignore_stderr().read();
    if version.is_ok_and(|version| version.contains(BPF_LINKER)) {
        return Ok(linker);
    }
    eprintln!("Building bpf-linker {BPF_LINKER} in {}", cache.display());
    let mut path = vec![llvm_bin()];
    path.retain(|folder| folder.is_dir());
    path.extend(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
    cmd!(
        sh,
        "cargo install bpf-linker@{BPF_LINKER} --locked --force --root {cache}"
    )
    .args([
        "--no-default-features",
        "--features",
        &format!("llvm-{LLVM}"),
    ])
    .env("PATH", env::join_paths(path)?)
    // LLVM does the linker's work, so optimising the rest would only delay the first run.
    .env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0")
    .env("CARGO_PROFILE_RELEASE_DEBUG", "false")
    .run()?;
    Ok(linker)
}

/// The source of this toolchain's standard library.
pub fn rust_library_source(sh: &Shell) -> Result<PathBuf> {
    let library = |prefix: &Path| prefix.join("lib/rustlib/src/rust/library");
    let in_sysroot = library(cmd!(sh, "rustc --print sysroot").read()?.as_ref());
    if in_sysroot.is_dir() {
        return Ok(in_sysroot);
    }
    let version = cmd!(sh, "rustc --version").read()?;
    let version = version.split(' ').nth(1).context("rustc gave no version")?;
    let folder = format!("rust-src-{version}");
    if !workspace::cache_dir()?.join(&folder).is_dir() {
        eprintln!("Installing rust-src");
        let rustup = cmd!(sh, "rustup component add rust-src").ignore_stderr();
        if rustup.run().is_ok() && in_sysroot.is_dir() {
            return Ok(in_sysroot);
        }
    }
    let prefix = conda_prefix(sh, &folder, &format!("rust-src={version}"))
        .context("`rustup component add rust-src` failed, and so did its stand-in")?;
    Ok(library(&prefix))
}
