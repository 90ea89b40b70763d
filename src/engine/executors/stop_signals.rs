//! Catches the signals that ask this process to stop.

/// Calls `handler` on Ctrl-C, SIGTERM and a hang-up. A signal that is ignored, as under `nohup`, stays so, and one
/// that a program which embeds qbuild catches stays that program's.
#[cfg(unix)]
pub fn on_stop_signal(handler: fn()) {
    use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
    use signal_hook::iterator::Signals;

    let taken = ignored_or_caught();
    let free = [SIGHUP, SIGINT, SIGTERM]
        .into_iter()
        .filter(|signal| taken & (1 << (signal - 1)) == 0);
    if let Ok(mut signals) = Signals::new(free) {
        std::thread::spawn(move || signals.forever().for_each(|_| handler()));
    }
}

#[cfg(not(unix))]
pub fn on_stop_signal(_: fn()) {}

/// One bit for each signal, as Linux lists them. Slurm runs on no other system.
#[cfg(unix)]
fn ignored_or_caught() -> u64 {
    let status = fs_err::read_to_string("/proc/self/status").unwrap_or_default();
    let mut signals = 0;
    for line in status.lines() {
        if let Some(("SigIgn" | "SigCgt", mask)) = line.split_once(':') {
            signals |= u64::from_str_radix(mask.trim(), 16).unwrap_or_default();
        }
    }
    signals
}
