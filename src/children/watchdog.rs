//! A small process that ends a child and its descendants when this process is gone.
//!
//! It notices that by a pipe that closes. So it also works after SIGKILL, and needs no signal
//! handler, which a library must leave to its host.

use std::fs::File;
use std::io::{PipeReader, Write};
use std::process::{Child, Command, Stdio};

/// At a terminal, Ctrl-C may have reached the child already, and SIGTERM would cut its clean-up short.
const TENTHS_TO_WAIT_AT_A_TERMINAL: u32 = 5;
const NEW_GROUP: u32 = 0;

/// Dropping it ends the child and all that the child has started, and waits for that.
pub struct Watchdog(Child);

impl Watchdog {
    /// Comes before `command` is started with these pipes. `None` on a system without a Unix shell.
    pub fn start(command: &mut Command, stdout: &PipeReader, stderr: &PipeReader) -> Option<Self> {
        // The watchdog's group is the surest way to find a child's descendants. But only this process's
        // group can ask for a password at the terminal, and gets Ctrl-C and Ctrl-Z.
        let has_terminal = File::open("/dev/tty").is_ok();
        let tenths_to_wait = if has_terminal {
            TENTHS_TO_WAIT_AT_A_TERMINAL
        } else {
            0
        };
        let mut shell = Command::new("/bin/sh");
        shell
            .args(["-c", include_str!("watchdog.sh"), "qbuild-watchdog"])
            .arg(tenths_to_wait.to_string())
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap_or_default())
            .current_dir("/")
            .stdin(Stdio::piped())
            .stdout(stdout.try_clone().ok()?)
            .stderr(stderr.try_clone().ok()?);
        // A signal to this process's whole group must not end the watchdog too.
        set_group(&mut shell, NEW_GROUP);
        let watchdog = Self(shell.spawn().ok()?);
        if !has_terminal {
            set_group(command, watchdog.0.id());
        }
        Some(watchdog)
    }

    pub fn watch(&mut self, child: &Child) {
        self.tell(&child.id().to_string());
    }

    /// Starts to end the child and its descendants, as if this process were gone.
    pub fn end_child(&mut self) {
        self.0.stdin = None;
    }

    /// For a child that has ended: ends what it left running.
    pub fn end_leftovers(mut self) {
        self.tell("ended");
    }

    /// For a child that has ended: leaves alone what it left running.
    pub fn dismiss(mut self) {
        let _ = self.0.kill();
    }

    fn tell(&mut self, line: &str) {
        // If someone has killed the watchdog, the child still does its work.
        if let Some(pipe) = &mut self.0.stdin {
            let _ = pipe.write_all(format!("{line}\n").as_bytes());
        }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        // This closes the pipe first.
        let _ = self.0.wait();
    }
}

#[cfg(unix)]
fn set_group(command: &mut Command, leader: u32) {
    std::os::unix::process::CommandExt::process_group(command, leader as i32);
}

#[cfg(not(unix))]
fn set_group(_: &mut Command, _: u32) {}
