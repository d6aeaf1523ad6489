//! Files on `ctl`'s own machine.

use std::{
    fs::File,
    io::{self, Read, Seek},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use roost_proto::Content;
use roost_text::size;
use roost_transfer::{Landing, content_of};
use rustix::fs::{MemfdFlags, memfd_create};

/// A stream has to be kept whole before it is sent. Up to this size, as any secret has, that touches no disk.
const IN_MEMORY_BYTES: u64 = 1 << 20;
const MAX_STREAM_BYTES: u64 = 4 << 30;
/// For what has no permissions of its own, and for a fetched file that is new.
const PRIVATE: u32 = 0o600;
const STANDARD: &str = "-";

/// A file to send.
#[derive(Clone)]
pub(super) struct Source {
    pub(super) file: Arc<File>,
    pub(super) content: Content,
    pub(super) mode: u32,
    /// With no link in it. A stream has none.
    pub(super) path: Option<PathBuf>,
}

impl Source {
    pub(super) fn open(path: &Path) -> Result<Self> {
        if path == STANDARD {
            return Self::of_stdin(b"");
        }
        let open = || {
            let file = File::open(path)?;
            let found = file.metadata()?;
            ensure!(!found.is_dir(), "it is a directory; send an archive of it");
            // The kernel's own files tell no size.
            let mut source = if found.is_file() && found.len() > 0 {
                Self::of_file(file)?
            } else {
                Self::of_stream(file)?
            };
            if found.is_file() {
                source.mode = found.mode() & 0o777;
                source.path = path.canonicalize().ok();
            }
            anyhow::Ok(source)
        };
        open().with_context(|| format!("cannot read {}", path.display()))
    }

    pub(super) fn of_stdin(prefix: &[u8]) -> Result<Self> {
        Self::of_stream(prefix.chain(io::stdin())).context("cannot read the standard input")
    }

    pub(super) fn of_stream(mut stream: impl Read) -> Result<Self> {
        let mut start = Vec::new();
        stream
            .by_ref()
            .take(IN_MEMORY_BYTES)
            .read_to_end(&mut start)?;
        let has_ended = (start.len() as u64) < IN_MEMORY_BYTES;
        let mut file = match has_ended {
            true => memfd_create("input", MemfdFlags::CLOEXEC)?.into(),
            false => tempfile::tempfile()?,
        };
        // A terminal would wait for a second end.
        let rest = stream.take(if has_ended { 0 } else { MAX_STREAM_BYTES });
        let bytes = io::copy(&mut start.chain(rest), &mut file)?;
        ensure!(
            bytes <= MAX_STREAM_BYTES,
            "a stream has at most {}",
            size(MAX_STREAM_BYTES)
        );
        Self::of_file(file)
    }

    fn of_file(file: File) -> Result<Self> {
        Ok(Self {
            content: content_of(&file)?,
            file: file.into(),
            mode: PRIVATE,
            path: None,
        })
    }
}

/// Where a fetched file goes. `None` is the standard output.
pub(crate) struct Destination(pub(super) Option<PathBuf>);

impl Destination {
    /// Fails now if it would fail after the transfer.
    pub(super) fn new(local: &Path, remote: &str) -> Result<Self> {
        if local == STANDARD || local == "/dev/stdout" {
            return Ok(Self(None));
        }
        let check = || {
            let mut path = std::path::absolute(local)?;
            if path.is_dir() || local.as_os_str().as_encoded_bytes().ends_with(b"/") {
                path.push(
                    Path::new(remote)
                        .file_name()
                        .context("the path on the box names no file")?,
                );
            }
            let path = path.canonicalize().unwrap_or(path);
            let nothing = Content {
                hash: [0; 32],
                bytes: 0,
            };
            landing(&path, nothing)?.present()?;
            rustix::fs::access(path.parent().unwrap_or(&path), rustix::fs::Access::WRITE_OK)
                .map_err(io::Error::from)?;
            anyhow::Ok(Self(Some(path)))
        };
        check().with_context(|| format!("cannot write {}", local.display()))
    }

    /// `fill` completes a draft, which may have the start of the content. Gives that if it is still to be printed.
    pub(super) async fn receive(
        &self,
        content: Content,
        fill: impl AsyncFnOnce(File) -> Result<()>,
    ) -> Result<Option<File>> {
        let Some(path) = &self.0 else {
            let mut draft = tempfile::tempfile()?;
            fill(draft.try_clone()?).await?;
            draft.rewind()?;
            return Ok(Some(draft));
        };
        let failure = || format!("cannot write {}", path.display());
        let landing = landing(path, content).with_context(failure)?;
        if !landing.has_arrived().with_context(failure)? {
            let draft = landing.open_draft().with_context(failure)?;
            if let Err(error) = fill(draft.try_clone()?).await {
                if draft.metadata()?.len() == 0 {
                    landing.discard();
                }
                return Err(error);
            }
            landing.commit(None, PRIVATE).with_context(failure)?;
        }
        Ok(None)
    }

    pub(super) fn receipt(&self, content: Content) -> String {
        let line =
            |path: &PathBuf| format!("{} written to {}\n", size(content.bytes), path.display());
        self.0.as_ref().map(line).unwrap_or_default()
    }
}

fn landing(path: &Path, content: Content) -> Result<Landing> {
    let (dir, name) = path
        .parent()
        .zip(path.file_name())
        .context("it names no file")?;
    Ok(Landing::new(File::open(dir)?, name, content))
}
