//! Puts a download into its task's folder. No entry of an archive gets beyond the artifact's destination.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use drover_schemas::{Artifact, ArtifactMode, Compression, Memory, Packing, names};
use flate2::read::MultiGzDecoder;
use tar::EntryType;
use tokio_util::sync::CancellationToken;

use crate::folder::{Folder, Rights};

/// What an entry counts for besides its content, so that their number is bounded too.
const WEIGHT_OF_AN_ENTRY: u64 = 4096;
/// For the names and attributes before one entry of a tar archive, which are read into memory.
const LONGEST_HEADERS: u64 = 1 << 20;
/// Twice what `xz -9` needs.
const LARGEST_DICTIONARY_KIB: u32 = 128 << 10;
const DEEPEST: usize = 64;
const LONGEST_LINK: u64 = 4096;
const NOT_ONE_FILE: &str = "with mode: file, an archive must hold exactly one file";
const PROGRAM: Rights = Rights::of(0o755);

struct Unpacker {
    root: Folder,
    limit: Memory,
    left: u64,
    /// The parts of the path of the entry before.
    last: Vec<String>,
    abandoned: CancellationToken,
    is_writable: bool,
    /// With `mode: file`: the name that the archive's one file gets, and whether it has been met.
    only: Option<(String, bool)>,
}

/// `name` is the last part of the URL's path.
pub(super) fn into_task(
    file: File,
    artifact: &Artifact,
    name: &str,
    task_dir: &Path,
    limit: Memory,
    abandoned: CancellationToken,
) -> io::Result<()> {
    let (place, packing) = (artifact.place().map_err(io::Error::other)?, artifact.packing().map_err(io::Error::other)?);
    let is_compressed = matches!(packing, Packing::Single(it) if it != Compression::None);
    let plain = [".gz", ".bz2", ".xz", ".zst"].iter().filter(|_| is_compressed).find_map(|it| name.strip_suffix(it));
    let (name, folders, is_file) = match place.parts.split_last() {
        Some((name, folders)) if artifact.mode == ArtifactMode::File => (*name, folders, true),
        _ => (plain.unwrap_or(name), &place.parts[..], false),
    };
    let (root, only) = (Folder::root_of(&place, task_dir)?, is_file.then(|| (name.to_owned(), false)));
    let is_writable = artifact.writable;
    let mut unpacker = Unpacker { root, limit, left: limit.0, last: Vec::new(), abandoned, is_writable, only };
    unpacker.root = unpacker.descend(folders)?;
    match packing {
        Packing::Single(_) if name.is_empty() => Err(io::Error::other("its URL names no file; give mode: file")),
        Packing::Single(compression) => unpacker.file(name, PROGRAM, expanded(file, compression)?),
        Packing::Tar(compression) => unpacker.tar(expanded(file, compression)?),
        Packing::Zip => unpacker.zip(file),
    }?;
    if matches!(unpacker.only, Some((_, false))) {
        return Err(io::Error::other(NOT_ONE_FILE));
    }
    unpacker.root.sync_file_system()
}

fn expanded(file: File, compression: Compression) -> io::Result<Box<dyn Read>> {
    let file = BufReader::new(file);
    Ok(match compression {
        Compression::None => Box::new(file),
        Compression::Gzip => Box::new(MultiGzDecoder::new(file)),
        Compression::Bzip2 => Box::new(bzip2::read::MultiBzDecoder::new(file)),
        Compression::Xz => Box::new(lzma_rust2::XzReader::new_mem_limit(file, true, LARGEST_DICTIONARY_KIB)),
        Compression::Zstd => Box::new(Frames(file, None)),
    })
}

/// Reads one Zstandard frame after another.
struct Frames(BufReader<File>, Option<ruzstd::decoding::FrameDecoder>);

impl Read for Frames {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(input, frame) = self;
        loop {
            match frame {
                Some(frame) if frame.can_collect() > 0 => return frame.read(buffer),
                Some(frame) if !frame.is_finished() => {
                    let step = ruzstd::decoding::BlockDecodingStrategy::UptoBlocks(1);
                    frame.decode_blocks(&mut *input, step).map_err(io::Error::other)?;
                }
                Some(_) if input.fill_buf()?.is_empty() => return Ok(0),
                _ => frame.get_or_insert_default().reset(&mut *input).map_err(io::Error::other)?,
            }
        }
    }
}

fn parts(path: &str) -> io::Result<Vec<&str>> {
    names::inner_path(path)
        .ok()
        .filter(|parts| parts.len() <= DEEPEST)
        .ok_or_else(|| io::Error::other(format!("the entry {path:.200} leads out of its folder")))
}

/// Calls `count` with the length of each piece, which can stop the reading.
struct Counted<R, F>(R, F);

impl<R: Read, F: FnMut(u64) -> io::Result<()>> Read for Counted<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.1(length as u64).map(|()| length)
    }
}

impl Unpacker {
    fn spend(&mut self, bytes: u64) -> io::Result<()> {
        let too_large =
            || io::Error::other(format!("it unpacks to more than the agent's --artifact-max-size, {}", self.limit));
        self.left = self.left.checked_sub(bytes).ok_or_else(too_large)?;
        if self.abandoned.is_cancelled() { Err(io::Error::other("it was given up")) } else { Ok(()) }
    }

    /// An entry also pays for each folder that it may make.
    fn enter(&mut self, path: &str) -> io::Result<()> {
        let parts: Vec<String> = path.split('/').take(DEEPEST + 1).map(String::from).collect();
        if parts.len() > DEEPEST {
            return Err(io::Error::other(format!("the entry {path:.200} is more than {DEEPEST} folders deep")));
        }
        let new = parts.len() - parts.iter().zip(&self.last).take_while(|(own, last)| own == last).count();
        self.last = parts;
        self.spend(WEIGHT_OF_AN_ENTRY * new.max(1) as u64)
    }

    fn descend(&self, parts: &[&str]) -> io::Result<Folder> {
        if self.is_writable { self.root.descend_openly(parts) } else { self.root.descend(parts) }
    }

    fn folder(&self, path: &str) -> io::Result<()> {
        if self.only.is_some() { Ok(()) } else { self.descend(&parts(path)?).map(drop) }
    }

    fn file(&mut self, path: &str, rights: Rights, content: impl Read) -> io::Result<()> {
        let (path, rights) = match &mut self.only {
            Some((_, true)) => return Err(io::Error::other(NOT_ONE_FILE)),
            Some((name, is_met)) => {
                *is_met = true;
                (name.clone(), PROGRAM)
            }
            None => (path.to_owned(), rights),
        };
        let parts = parts(&path)?;
        let (name, folders) = parts.split_last().ok_or_else(|| io::Error::other("a file has no name"))?;
        let rights = Rights::of(rights.mode | if self.is_writable { 0o022 } else { 0 });
        self.descend(folders)?.write(name, rights, Counted(content, |bytes| self.spend(bytes)))
    }

    /// A target climbs first and then descends, so no chain of links adds up to a way out.
    fn link(&self, path: &str, target: &str) -> io::Result<()> {
        let (parts, climbs) = (parts(path)?, target.split('/').take_while(|part| *part == "..").count());
        let rest = target.splitn(climbs + 1, '/').nth(climbs).unwrap_or_default();
        if climbs >= parts.len() || target.starts_with('/') || names::inner_path(rest).is_err() {
            return Err(io::Error::other(format!("the link {path:.200} leads out of its folder")));
        }
        let (folder, name) = self.root.holder_of(&parts)?;
        folder.link(name, target.as_ref())
    }

    fn tar(&mut self, input: impl Read) -> io::Result<()> {
        let allowance = std::cell::Cell::new(LONGEST_HEADERS);
        let draw = |bytes| {
            allowance
                .get()
                .checked_sub(bytes)
                .map(|left| allowance.set(left))
                .ok_or_else(|| io::Error::other("an entry's header is too long"))
        };
        let text = |bytes: &[u8]| {
            String::from_utf8(bytes.into()).map_err(|_| io::Error::other("an entry's name is not UTF-8"))
        };
        let mut archive = tar::Archive::new(Counted(input, draw));
        for entry in archive.entries()? {
            let mut entry = entry?;
            allowance.set(u64::MAX);
            let (path, target) = (text(&entry.path_bytes())?, text(&entry.link_name_bytes().unwrap_or_default())?);
            self.enter(&path)?;
            match entry.header().entry_type() {
                EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                    self.file(&path, readable(entry.header().mode()?), &mut entry)?;
                }
                EntryType::Directory => self.folder(&path)?,
                EntryType::Symlink | EntryType::Link if self.only.is_some() => {
                    return Err(io::Error::other(NOT_ONE_FILE));
                }
                EntryType::Symlink => self.link(&path, &target)?,
                EntryType::Link => {
                    let ((folder, name), original) =
                        (self.root.holder_of(&parts(&path)?)?, self.root.holder_of(&parts(&target)?)?);
                    // A relative link would mean something else in another folder.
                    if !original.0.path().join(original.1).symlink_metadata()?.is_file() {
                        return Err(io::Error::other(format!("the link {path:.200} is not to a file")));
                    }
                    folder.hard_link(name, original)?;
                }
                EntryType::XGlobalHeader => {}
                _ => return Err(io::Error::other(format!("the entry {path:.200} is no file, folder or link"))),
            }
            allowance.set(LONGEST_HEADERS);
        }
        Ok(())
    }

    fn zip(&mut self, file: File) -> io::Result<()> {
        let mut archive = zip::ZipArchive::new(BufReader::new(file))?;
        for position in 0..archive.len() {
            let entry = archive.by_index(position)?;
            let path = String::from_utf8_lossy(entry.name_raw()).into_owned();
            self.enter(&path)?;
            if entry.is_dir() {
                self.folder(&path)?;
            } else if entry.is_symlink() && self.only.is_none() {
                self.link(&path, &io::read_to_string(entry.take(LONGEST_LINK))?)?;
            } else {
                self.file(&path, readable(entry.unix_mode().unwrap_or(0)), entry)?;
            }
        }
        Ok(())
    }
}

/// The files are the agent's, and the task may be any user.
fn readable(mode: u32) -> Rights {
    if mode & 0o111 == 0 { Rights::READABLE } else { PROGRAM }
}

#[cfg(test)]
mod tests {
    use std::io::{Seek, Write};
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    type Entry<'a> = (EntryType, &'a str, &'a str);

    fn tar_of(entries: &[Entry<'_>]) -> Vec<u8> {
        let mut archive = tar::Builder::new(Vec::new());
        for (kind, path, text) in entries {
            let (mut header, content) = (tar::Header::new_gnu(), if kind.is_file() { *text } else { "" });
            // The builder itself would refuse these paths.
            header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
            header.set_link_name_literal(if kind.is_file() { "" } else { text }).unwrap();
            header.set_entry_type(*kind);
            header.set_mode(0o4700);
            header.set_size(content.len() as u64);
            header.set_cksum();
            archive.append(&header, content.as_bytes()).unwrap();
        }
        archive.into_inner().unwrap()
    }

    fn zip_of(entries: &[Entry<'_>]) -> Vec<u8> {
        let (mut archive, options) =
            (zip::ZipWriter::new(io::Cursor::new(Vec::new())), zip::write::SimpleFileOptions::default());
        for (kind, path, text) in entries {
            match kind {
                EntryType::Symlink => archive.add_symlink(*path, *text, options).unwrap(),
                _ => archive.start_file(*path, options).map(|()| archive.write_all(text.as_bytes()).unwrap()).unwrap(),
            }
        }
        archive.finish().unwrap().into_inner()
    }

    /// Into `task/local` of a folder that has nothing else.
    fn unpack(name: &str, bytes: &[u8]) -> (tempfile::TempDir, io::Result<()>) {
        let (dir, mut file) = (tempfile::tempdir().unwrap(), tempfile::tempfile().unwrap());
        std::fs::create_dir(dir.path().join("task")).unwrap();
        file.write_all(bytes).and_then(|()| file.rewind()).unwrap();
        let artifact = Artifact { source: format!("http://host/{name}").as_str().into(), ..Artifact::default() };
        let outcome =
            into_task(file, &artifact, name, &dir.path().join("task"), Memory(64 << 10), CancellationToken::new());
        let names = |folder: &str| dir.path().join(folder).read_dir().unwrap().count();
        assert_eq!((names(""), names("task")), (1, 1), "{name} has left its folder");
        (dir, outcome)
    }

    #[test]
    fn files_and_inner_links_are_unpacked_without_special_rights() {
        let entries = [(EntryType::Regular, "./bin/run", "text"), (EntryType::Symlink, "lib/run", "../bin/run")];
        for (name, bytes) in [("a.tar", tar_of(&entries)), ("a.zip", zip_of(&entries))] {
            let (dir, outcome) = unpack(name, &bytes);
            let file = dir.path().join("task/local/lib/run");
            assert_eq!(outcome.and_then(|()| std::fs::read_to_string(&file)).unwrap(), "text");
            assert_eq!(file.metadata().unwrap().permissions().mode() & 0o7044, 0o044);
        }
    }

    #[test]
    fn no_entry_leaves_the_destination_or_fills_the_disk() {
        use EntryType::{Char, Link, Regular, Symlink};
        let large = "x".repeat(65 << 10);
        let both: [(&[Entry<'_>], &str); 8] = [
            (&[(Regular, "../out", "")], "leads out"),
            (&[(Regular, "a/../../../out", "")], "leads out"),
            (&[(Symlink, "a", "/etc")], "leads out"),
            (&[(Symlink, "a/b", "../..")], "leads out"),
            (&[(Symlink, "a", "."), (Symlink, "b", "a/..")], "leads out"),
            (&[(Symlink, "a", "."), (Regular, "a/b", "")], "is a link"),
            (&[(Regular, &"a/".repeat(20)[..39], "")], "--artifact-max-size"),
            (&[(Regular, "a", &large)], "--artifact-max-size"),
        ];
        let only_tar: [(&[Entry<'_>], &str); 4] = [
            (&[(Regular, "/dev/null/out", "")], "leads out"),
            (&[(Link, "a", "../../out")], "leads out"),
            (&[(Symlink, "a/b", ".."), (Link, "c", "a/b")], "not to a file"),
            (&[(Char, "a", "")], "no file"),
        ];
        let tars = both.iter().chain(&only_tar).map(|(entries, cause)| ("a.tar", tar_of(entries), cause));
        for (name, bytes, cause) in tars.chain(both.iter().map(|(entries, cause)| ("a.zip", zip_of(entries), cause))) {
            let message = unpack(name, &bytes).1.unwrap_err().to_string();
            assert!(message.contains(cause), "{name}: {message}");
        }
        ["a.tar", "a.tgz", "a.gz", "a.zip"]
            .iter()
            .for_each(|name| assert!(unpack(name, &[7; 2000]).1.is_err(), "{name}"));
    }
}
