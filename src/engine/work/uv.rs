//! Recipes fetch their exporters with uv. On a machine that lacks it, qbuild keeps a copy of its own.

use std::env::{self, consts};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, anyhow, ensure};

use crate::engine::events::Event;
use crate::engine::session::Session;
use crate::ops::Command;
use crate::scratch;
use crate::source::Network;
use crate::wheels::unpack_wheel;

const PROGRAM: &str = "uv";
const PINNED_VERSION: &str = "0.14.0";

/// The same command, with the path of that copy if it runs uv and the PATH has none.
pub fn with_uv_at_hand(session: &Session, command: &Command) -> Result<Command> {
    let mut command = command.clone();
    if command.run[0] == PROGRAM && !command.sets_path() && !is_on_path() {
        let copy = own_copy(session).context("this step needs uv, which is not on the PATH")?;
        command.run[0] = copy.display().to_string();
    }
    Ok(command)
}

fn file_name() -> String {
    format!("{PROGRAM}{}", consts::EXE_SUFFIX)
}

fn is_on_path() -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).any(|folder| can_run(&folder.join(file_name())))
}

#[cfg(unix)]
fn can_run(path: &Path) -> bool {
    use std::os::unix::fs::PermissionsExt;
    let metadata = path.metadata();
    metadata.is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

#[cfg(not(unix))]
fn can_run(path: &Path) -> bool {
    path.is_file()
}

fn own_copy(session: &Session) -> Result<PathBuf> {
    // Steps that run side by side share one install.
    static INSTALLING: Mutex<()> = Mutex::new(());
    let _installing = INSTALLING.lock();
    let name = format!("{PINNED_VERSION}-{}-{}", consts::OS, consts::ARCH);
    let folder = std::path::absolute(session.store.uv().join(name))?;
    let program = folder.join(file_name());
    if program.is_file() {
        return Ok(program);
    }
    ensure!(
        session.options.network != Network::Offline,
        "`--offline` does not install it; run `pip install uv`"
    );
    session.observer.notify(Event::Installing {
        name: PROGRAM,
        version: PINNED_VERSION,
        folder: &folder,
    });
    let unpacked = session.scratch_folder()?;
    unpack_wheel(PROGRAM, PINNED_VERSION, unpacked.path())
        .map_err(|reason| anyhow!("{reason}; run `pip install uv`"))?;
    let new_program = unpacked.path().join("bin").join(file_name());
    scratch::flush(&new_program)?;
    fs_err::create_dir_all(folder)?;
    fs_err::rename(new_program, &program)?;
    Ok(program)
}
