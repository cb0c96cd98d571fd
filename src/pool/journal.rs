//! The allocation log, in RMM's columns.

use crate::driver::PerProcess;
use crate::stream::StreamState;
use crate::sync::{global, thread_number};
use crate::{Error, Result};
use std::collections::{BTreeSet, HashMap};
use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

/// Written a row at a time: a pool in a static is never dropped, and a crash is when it matters.
pub struct Journal {
    file: File,
    path: PathBuf,
    /// False for a pipe or a device, which is neither locked nor cut.
    is_regular: bool,
    /// The bytes of whole rows in the file.
    length: u64,
    /// What each live block was asked for, which its free's row repeats.
    sizes: HashMap<usize, usize>,
}

impl Journal {
    /// Claims the file, and leaves what is in it until [`begin`](Self::begin).
    pub fn open(path: &Path) -> Result<Self> {
        let cannot_create = |error: io::Error| failure(path, "cannot be created", error.kind());
        let file = File::options().write(true).create(true).truncate(false).open(path);
        let file = file.map_err(cannot_create)?;
        let is_regular = file.metadata().map_err(cannot_create)?.is_file();
        // The lock is the file's, so it holds under any name and against any process. A file
        // system without locks still gets its log. Windows' locks would keep readers out too.
        if cfg!(unix) && is_regular && matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            let problem = "is being written by another placement or pool";
            return Err(failure(path, problem, ErrorKind::ResourceBusy));
        }
        Ok(Self { file, path: path.into(), is_regular, length: 0, sizes: HashMap::new() })
    }

    /// Replaces what was in the file with the header.
    pub fn begin(&mut self) -> Result<()> {
        self.cut().map_err(|error| failure(&self.path, "cannot be emptied", error.kind()))?;
        self.append("Thread,Time,Action,Pointer,Size,Stream\n")
    }

    /// Lets another log have the file. Closing it would not while a forked child has it open.
    pub fn release(&self) {
        _ = self.file.unlock();
    }

    pub fn allocated(
        &mut self,
        address: Option<usize>,
        size: usize,
        on: &StreamState,
    ) -> Result<()> {
        let Some(address) = address else { return self.write("allocate failure", 0, size, on) };
        self.sizes.insert(address, size);
        self.write("allocate", address, size, on)
    }

    pub fn freed(&mut self, address: usize, on: &StreamState) -> Result<()> {
        let size = self.sizes.remove(&address).unwrap_or(0);
        self.write("free", address, size, on)
    }

    fn write(&mut self, action: &str, address: usize, size: usize, on: &StreamState) -> Result<()> {
        // Our id, since handles are reused. 0 is no stream.
        let stream = if on.is_stream() { on.id().0 } else { 0 };
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let (seconds, micros) = (now.as_secs(), now.subsec_micros());
        let (hour, minute, second) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
        let time = format_args!("{hour:02}:{minute:02}:{second:02}.{micros:06}");
        let thread = thread_number();
        self.append(&format!("{thread},{time},{action},{address:#x},{size},{stream:#x}\n"))
    }

    /// Writes all of a row or none, so that the next one after a full disk starts its own line.
    fn append(&mut self, row: &str) -> Result<()> {
        if let Err(error) = self.file.write_all(row.as_bytes()) {
            _ = self.cut();
            return Err(failure(&self.path, "cannot be written", error.kind()));
        }
        self.length += row.len() as u64;
        Ok(())
    }

    /// Drops whatever follows the whole rows.
    fn cut(&mut self) -> io::Result<()> {
        if self.is_regular {
            self.file.seek(SeekFrom::Start(self.length))?;
            self.file.set_len(self.length)?;
        }
        Ok(())
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        self.release();
    }
}

/// Errors are `Copy`, so each path that one names is kept for good, once.
fn failure(path: &Path, problem: &'static str, kind: ErrorKind) -> Error {
    global! {
        static NAMED: PerProcess<BTreeSet<&'static str>> = PerProcess::new();
    }
    let mut named = NAMED.lock();
    let name = path.display().to_string();
    let path = named.get(name.as_str()).copied().unwrap_or_else(|| name.leak());
    named.insert(path);
    Error::Log { path, problem, kind }
}
