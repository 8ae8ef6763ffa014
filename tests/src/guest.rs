//! A virtual machine with Debian's 6.1 kernel, under QEMU's emulation and without a network.
//!
//! The guest has no disk. It gets a copy of a stage, of `kpx-trace`, of Debian's MPICH and of the
//! programs asked for, each at its path on the host; runs a script in the stage, as root; and sends
//! the stage back. Its clock is real but its CPUs are very slow, so keep jobs small.

use std::collections::BTreeSet;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::Duration;
use std::{env, fs};

use tempfile::TempDir;

use crate::{Outcome, Process, Stage, kpx_trace, run};

const KERNEL_PACKAGE: &str = "linux-image-cloud-amd64";
const MPICH_TOOLS: [&str; 2] = ["/usr/bin/mpirun.mpich", "/usr/bin/hydra_pmi_proxy"];
/// The C library loads this one by itself, when a thread is cancelled.
const UNLISTED_LIBRARY: &str = "/lib/x86_64-linux-gnu/libgcc_s.so.1";
const NODE_MEBIBYTES: u32 = 768;
/// It only turns a hang into a failure.
const DEADLINE: Duration = Duration::from_secs(300);

pub struct Guest {
    programs: Vec<PathBuf>,
    numa_nodes: u32,
}

impl Default for Guest {
    /// Two CPUs on one NUMA node.
    fn default() -> Self {
        Self {
            programs: MPICH_TOOLS.map(PathBuf::from).into(),
            numa_nodes: 1,
        }
    }
}

impl Guest {
    /// Adds a program or a library, with the libraries that it links.
    pub fn with(mut self, program: impl Into<PathBuf>) -> Self {
        self.programs.push(program.into());
        self
    }

    /// Puts CPU 0 and CPU 1 on a node each, with half of the memory.
    pub fn with_two_numa_nodes(mut self) -> Self {
        self.numa_nodes = 2;
        self
    }

    /// Boots, and runs `script` with busybox's `sh -e`. `programs/guest-init` has helpers for it.
    #[track_caller]
    pub fn run(&self, stage: &Stage, script: &str) -> Outcome {
        let work = TempDir::with_prefix("kpx-guest-").expect("create a temporary folder");
        let [root, initrd, results] = ["root", "initrd", "results"].map(|it| work.path().join(it));
        self.lay_out(&root, stage);
        fs::write(root.join("script"), script).expect("write the script");
        let pack = "find . | busybox cpio -o -H newc -R 0:0 > \"$0\"";
        run(Command::new("sh")
            .args(["-ec", pack])
            .arg(&initrd)
            .current_dir(&root));

        let mut machine = Process::spawn(&mut self.qemu(stage, &initrd, &results));
        let console = machine.wait_within(DEADLINE).success().stdout;
        let mut unpack = Command::new("tar");
        let unpacked = stage.run(unpack.args(["--no-same-owner", "-xf"]).arg(&results));
        assert!(
            unpacked.status.success() && stage.path("guest.status").exists(),
            "the guest sent nothing back:\n{console}"
        );
        let status: i32 = stage.read("guest.status").trim().parse().expect("a status");
        Outcome {
            status: ExitStatus::from_raw(status << 8),
            stdout: stage.read("guest.stdout"),
            stderr: stage.read("guest.stderr") + &console,
        }
    }

    fn lay_out(&self, root: &Path, stage: &Stage) {
        let place = |from: &Path, to: &Path| {
            let to = root.join(to.strip_prefix("/").expect("an absolute path"));
            fs::create_dir_all(to.parent().expect("a folder")).expect("create a folder");
            fs::copy(from, &to).unwrap_or_else(|e| panic!("copy {}: {e}", from.display()));
        };
        let tracer = PathBuf::from(kpx_trace().get_program());
        let mut files = BTreeSet::from([PathBuf::from(UNLISTED_LIBRARY)]);
        files.extend(self.programs.iter().cloned());
        files.extend(
            self.programs
                .iter()
                .chain([&tracer])
                .flat_map(|it| libraries_of(it)),
        );
        files.iter().for_each(|file| place(file, file));
        place(&tracer, "/usr/bin/kpx-trace".as_ref());
        place("/bin/busybox".as_ref(), "/bin/busybox".as_ref());
        place(&crate::source("guest-init"), "/init".as_ref());
        symlink("busybox", root.join("bin/sh")).expect("link the shell");
        run(Command::new("cp")
            .args(["-a", "--parents"])
            .arg(stage.folder())
            .arg(root));
        fs::set_permissions(root, PermissionsExt::from_mode(0o755)).expect("open the root");
    }

    fn qemu(&self, stage: &Stage, initrd: &Path, results: &Path) -> Command {
        let mut qemu = Command::new("qemu-system-x86_64");
        qemu.args(["-accel", "tcg", "-nic", "none", "-nodefaults", "-no-reboot"])
            .args(["-display", "none", "-cpu", "Nehalem", "-smp", "2,sockets=2"])
            .args(["-m", &format!("{}M", 2 * NODE_MEBIBYTES)])
            .args(["-serial", "stdio", "-serial"])
            .arg(format!("file:{}", results.display()))
            .arg("-kernel")
            .arg(kernel())
            .arg("-initrd")
            .arg(initrd)
            .arg("-append")
            .arg(format!(
                "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests tsc=reliable STAGE={}",
                stage.folder().display()
            ));
        for node in (0..self.numa_nodes).filter(|_| self.numa_nodes > 1) {
            qemu.arg("-object")
                .arg(format!(
                    "memory-backend-ram,id=node{node},size={NODE_MEBIBYTES}M"
                ))
                .arg("-numa")
                .arg(format!("node,nodeid={node},cpus={node},memdev=node{node}"));
        }
        qemu
    }
}

fn libraries_of(program: &Path) -> Vec<PathBuf> {
    // ldd fails on a static program, which needs none.
    let listing = Process::spawn(Command::new("ldd").arg(program))
        .wait()
        .stdout;
    let paths = listing
        .split_whitespace()
        .filter(|word| word.starts_with('/'));
    paths.map(PathBuf::from).collect()
}

/// Unpacks Debian's kernel beside the test programs, once. Installing it would alter the host's boot.
fn kernel() -> PathBuf {
    if let Some(kernel) = env::var_os("KPX_GUEST_KERNEL") {
        return kernel.into();
    }
    let executable = env::current_exe().expect("find the running executable");
    let kernel = executable.with_file_name("guest-vmlinuz");
    if !kernel.exists() {
        let folder = TempDir::new_in(executable.with_file_name("")).expect("create a folder");
        let fetch = r#"apt-get -qq download "$(apt-cache depends "$0" | awk '/Depends/ { print $2; exit }')"
            dpkg-deb --fsys-tarfile ./*.deb | tar -x ./boot
            mv boot/vmlinuz-* "$1""#;
        let mut shell = Command::new("sh");
        run(shell
            .args(["-ec", fetch, KERNEL_PACKAGE])
            .arg(&kernel)
            .current_dir(folder.path()));
    }
    kernel
}
