//! A real ext4 on a loop device, which can be filled, and can lose its power.

use std::fs::File;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use fastrand::Rng;

use crate::{Ran, until};

const BYTES: u64 = 400 << 20;
const PAGE: u64 = 4096;
const LOOP_MAJOR: u64 = 7;

/// Dropping it unmounts it, so what uses it must be gone by then.
pub(super) struct Disk {
    image: PathBuf,
    pub dir: PathBuf,
}

impl Disk {
    pub fn create(image: PathBuf, dir: PathBuf) -> Self {
        File::create(&image)
            .and_then(|file| file.set_len(BYTES))
            .and_then(|()| std::fs::create_dir(&dir))
            .expect("room for a disk");
        Ran::of(
            Command::new("mkfs.ext4")
                .args(["-q", "-m", "0", "-b", "4096", "-E", "nodiscard,lazy_journal_init"])
                .arg(&image),
            b"",
        )
        .succeeds();
        let disk = Self { image, dir };
        disk.mount();
        std::fs::remove_dir(disk.dir.join("lost+found")).expect("it is empty");
        std::fs::set_permissions(&disk.dir, PermissionsExt::from_mode(0o700)).expect("it is ours");
        disk
    }

    fn mount(&self) {
        // Without ext4's own mercy on programs that rename a file that they have not synced.
        Ran::of(
            Command::new("mount").args(["-o", "loop,noauto_da_alloc,noinit_itable"]).args([&self.image, &self.dir]),
            b"",
        )
        .succeeds();
    }

    fn unmount(&self) {
        until("nothing uses the disk", || nix::mount::umount(&self.dir) != Err(nix::errno::Errno::EBUSY));
        // A task that is being isolated has a copy of every mount for a moment, and the next mount would be of that copy.
        until("the disk's device is free", || {
            let devices = std::fs::read_dir("/sys/block").into_iter().flatten().flatten();
            let mut files = devices.flat_map(|device| std::fs::read_to_string(device.path().join("loop/backing_file")));
            !files.any(|file| self.image == Path::new(file.trim_end()))
        });
    }

    /// Panics unless the disk is mounted there, since what follows must never be done to the machine's own.
    fn root(&self) -> File {
        let device = |path: &Path| path.metadata().expect("the folder is there").dev();
        let own = device(&self.dir);
        assert!(own != device(&self.image) && nix::sys::stat::major(own) == LOOP_MAJOR, "the disk is not mounted");
        File::open(&self.dir).expect("it is mounted")
    }

    pub fn set_full(&self, is_full: bool) {
        let ballast = self.dir.join("ballast");
        if !is_full {
            // Without the sync, a power cut would bring the ballast back, and the disk would be full for good.
            return std::fs::remove_file(ballast).and_then(|()| File::open(&self.dir)?.sync_all()).unwrap_or_default();
        }
        self.root();
        let (Ok(file), mut length) = (File::create(ballast), 0) else { return };
        for step in [16 << 20, 1 << 20, 64 << 10, PAGE.cast_signed()] {
            while nix::fcntl::fallocate(&file, nix::fcntl::FallocateFlags::empty(), length, step).is_ok() {
                length += step;
            }
        }
    }

    /// Of what has not been synced, some pages have reached the disk, and perhaps the names. The rest is lost.
    pub fn cut_power(&self, random: &mut Rng) {
        for file in files_in(&self.dir).iter().flat_map(File::open) {
            let pages = file.metadata().map_or(0, |found| found.len() / PAGE + 1);
            for page in (0..pages.min(4096)).filter(|_| random.u8(..4) == 0) {
                sys::write_out(&file, page * PAGE, PAGE);
            }
        }
        sys::shut_down(&self.root(), random.bool()).expect("ext4 can be shut down");
        self.unmount();
        self.mount();
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        let _ = nix::mount::umount2(&self.dir, nix::mount::MntFlags::MNT_DETACH);
    }
}

/// Of the mounts of this thread, which are not those of its process.
pub(super) fn unmount_below(dir: &Path) {
    let table = std::fs::read_to_string("/proc/thread-self/mountinfo").unwrap_or_default();
    let points = table.lines().rev().filter_map(|line| line.split(' ').nth(4)).map(Path::new);
    for point in points.filter(|point| point.starts_with(dir) && *point != dir) {
        let _ = nix::mount::umount2(point, nix::mount::MntFlags::MNT_DETACH);
    }
}

pub(super) fn files_in(dir: &Path) -> Vec<PathBuf> {
    let within = |entry: std::fs::DirEntry| match entry.file_type() {
        Ok(kind) if kind.is_dir() => files_in(&entry.path()),
        Ok(kind) if kind.is_file() => vec![entry.path()],
        _ => Vec::new(),
    };
    let mut files: Vec<PathBuf> = std::fs::read_dir(dir).into_iter().flatten().flatten().flat_map(within).collect();
    files.sort();
    files
}

#[expect(unsafe_code, reason = "nix wraps neither call")]
mod sys {
    use std::fs::File;
    use std::os::fd::AsRawFd;

    use nix::libc;

    nix::ioctl_read!(going_down, b'X', 125, u32);

    /// Stops the file system at once. With `commits_names` its journal is written first, but no file's content.
    pub fn shut_down(mount: &File, commits_names: bool) -> nix::Result<i32> {
        let mut mode = if commits_names { 1 } else { 2 };
        // SAFETY: the descriptor is open, and the kernel reads one `u32` through the pointer, which outlives the call.
        unsafe { going_down(mount.as_raw_fd(), &raw mut mode) }
    }

    pub fn write_out(file: &File, offset: u64, length: u64) {
        let flags = libc::SYNC_FILE_RANGE_WRITE | libc::SYNC_FILE_RANGE_WAIT_AFTER;
        // SAFETY: it takes an open descriptor and three numbers, and touches no memory of ours.
        unsafe { libc::sync_file_range(file.as_raw_fd(), offset.cast_signed(), length.cast_signed(), flags) };
    }
}
