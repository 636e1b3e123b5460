//! Files that hold keys or other people's traffic.

use std::{
    fs::{self, File, Permissions},
    io::{self, BufWriter},
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

const MODE: u32 = 0o600;

/// Creates an empty file that only its owner can read. A pipe or a device stays as it is.
pub fn create(path: &Path) -> io::Result<File> {
    let file = File::options().write(true).create(true).truncate(true).mode(MODE).open(path)?;
    if file.metadata()?.is_file() {
        file.set_permissions(Permissions::from_mode(MODE))?;
    }
    Ok(file)
}

/// Where [`write`] keeps a file until it is whole. A crash may leave one.
pub fn temporary_of(path: &Path) -> PathBuf {
    path.with_added_extension("new")
}

/// Replaces a file whole or not at all, and returns only once a loss of power would leave it.
pub fn write(path: &Path, fill: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) -> Result<()> {
    let temporary = temporary_of(path);
    let write = || {
        let mut out = BufWriter::new(create(&temporary)?);
        fill(&mut out)?;
        out.into_inner()?.sync_all()?;
        fs::rename(&temporary, path)?;
        path.parent().map_or(Ok(()), |dir| File::open(dir)?.sync_all())
    };
    // On a full disk, the temporary file would keep the room that comes free.
    let written = write().inspect_err(|_| _ = fs::remove_file(&temporary));
    written.with_context(|| format!("cannot save {}", path.display()))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_write_that_fails_leaves_the_old_file_and_no_other() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("keys.json");
        write(&path, |out| out.write_all(b"old")).unwrap();
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, MODE);

        let cut_short = |out: &mut BufWriter<File>| {
            out.write_all(b"ne").and(out.flush()).and(Err(io::ErrorKind::StorageFull.into()))
        };
        assert!(write(&path, cut_short).unwrap_err().to_string().ends_with("keys.json"));
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);
    }
}
