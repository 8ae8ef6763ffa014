//! `kpx-trace manual`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{fs, io};

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use super::Arguments;

/// Where each shell looks, below a `share` folder.
const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions"),
    (Shell::Fish, "fish/vendor_completions.d"),
    (Shell::Zsh, "zsh/site-functions"),
];

#[derive(clap::Args)]
pub struct Options {
    /// The folder that has `man` in it, such as /usr/local/share or ~/.local/share
    #[arg(value_name = "FOLDER")]
    share: PathBuf,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let shown = options.share.display();
    write(&options.share)
        .with_context(|| format!("cannot write in {shown}; name another folder"))?;
    Ok(ExitCode::SUCCESS)
}

fn write(share: &Path) -> io::Result<()> {
    let made = |name| fs::create_dir_all(share.join(name)).map(|()| share.join(name));
    clap_mangen::generate_to(Arguments::command(), made("man/man1")?)?;
    for (shell, folder) in COMPLETIONS {
        clap_complete::generate_to(shell, &mut Arguments::command(), "kpx-trace", made(folder)?)?;
    }
    Ok(())
}
