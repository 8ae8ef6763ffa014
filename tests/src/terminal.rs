//! A real terminal: a shell in a tmux of its own.

use std::path::PathBuf;
use std::process::Command;

use crate::{Process, Stage, run, wait_for};

pub struct Terminal {
    socket: PathBuf,
    _server: Process,
}

impl Terminal {
    /// The shell has `$KPX`, and the stage as its folder.
    pub fn open(stage: &Stage, [columns, rows]: [u16; 2]) -> Self {
        let socket = stage.path("tmux");
        let mut server = Command::new("tmux");
        server
            .args(["-u", "-D", "-f", "/dev/null", "-S"])
            .arg(&socket);
        server.env("KPX", crate::kpx_trace().get_program());
        let mut server = stage.spawn(server.env_remove("NO_COLOR").env_remove("SUDO_UID"));
        server.wait_until("tmux to listen", |_| socket.exists());
        let terminal = Self {
            socket,
            _server: server,
        };
        let [columns, rows] = [columns, rows].map(|it| it.to_string());
        let folder = stage.folder().to_str().expect("a plain name");
        let size = ["-x", &columns, "-y", &rows, "-c", folder];
        terminal.tmux(
            &[
                &["new-session", "-d"],
                &size[..],
                &["env", "PS1=ready>", "sh"],
            ]
            .concat(),
        );
        terminal.shows("ready>");
        terminal
    }

    pub fn tmux(&self, words: &[&str]) -> String {
        run(Command::new("tmux")
            .args(["-u", "-S"])
            .arg(&self.socket)
            .args(words))
    }

    pub fn press(&self, keys: &[&str]) {
        self.tmux(&[&["send-keys"], keys].concat());
    }

    /// Waits until the screen is such, and gives it.
    #[track_caller]
    pub fn until(&self, what: &str, holds: impl Fn(&str) -> bool) -> String {
        wait_for(what, || {
            Some(self.tmux(&["capture-pane", "-p"])).filter(|screen| holds(screen))
        })
    }

    #[track_caller]
    pub fn shows(&self, text: &str) -> String {
        self.until(text, |screen| screen.contains(text))
    }

    /// A screen can be caught half drawn, so all that a test expects of it is waited for.
    #[track_caller]
    pub fn shows_all(&self, texts: &[&str]) {
        let holds = |screen: &str| texts.iter().all(|it| screen.contains(it));
        self.until(&texts.join(", "), holds);
    }

    /// The screen and what has scrolled off it, with colours as escapes and wrapped lines joined.
    pub fn transcript(&self) -> String {
        self.tmux(&["capture-pane", "-p", "-e", "-J", "-S", "-"])
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.transcript());
        }
    }
}
