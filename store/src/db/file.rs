//! Opening, creating, migrating and copying a store's file.

use std::{fs, os::unix::fs::OpenOptionsExt, path::Path, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use rusqlite::{Connection, ErrorCode, OpenFlags};

use roost_host::{files, report::Hinted};

const SMALLEST_PAGE: u64 = 512;
/// How long a write waits for another process's.
pub(super) const BUSY_PATIENCE: Duration = Duration::from_secs(30);

/// The format of one store.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    /// Four letters in SQLite's `application_id`, so that one store is never taken for another.
    pub application: [u8; 4],
    /// The SQL that leads from each version to the next. Its length is the current version, kept in `user_version`.
    pub migrations: &'static [&'static str],
    /// For a new file. Each commit writes whole pages, so small ones spare an SD card.
    pub page_bytes: u32,
    /// What to do about a damaged file.
    pub recovery: &'static str,
}

/// Opens a store, creating it only if there is no file. A damaged or newer file is refused and left as it is.
pub fn open(path: &Path, format: Format) -> Result<Connection> {
    let open = || {
        if !path.try_exists()? {
            create(path, format)?;
        }
        let version = check(path, format)?;
        let mut db = connect(path)?;
        // A copy made by another tool may be in another mode.
        db.execute_batch("PRAGMA journal_mode = WAL; SELECT * FROM pragma_user_version")?;
        // A killed process may have left its last commit in the page cache, and this one is about to act on it.
        // SQLite holds no lock on the log's file.
        fs::File::open(format!(
            "{}-wal",
            db.path().context("the path is not UTF-8")?
        ))?
        .sync_all()?;
        migrate(&mut db, format, version)?;
        anyhow::Ok(db)
    };
    open()
        .with_context(|| format!("cannot open {}", path.display()))
        .hint("check that its disk is writable and has space")
}

/// Another connection to a store that is open.
pub fn connect(path: &Path) -> Result<Connection> {
    let db = Connection::open_with_flags(
        path,
        OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX,
    )?;
    anyhow::ensure!(
        !db.is_readonly(rusqlite::MAIN_DB)?,
        "the file or its disk is read-only"
    );
    db.busy_timeout(BUSY_PATIENCE)?;
    db.set_prepared_statement_cache_capacity(48);
    // FULL makes SQLite fsync the log at every commit. `fullfsync` is what macOS needs for the same.
    db.execute_batch(
        "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA journal_size_limit = 8388608",
    )?;
    db.execute_batch("PRAGMA temp_store = MEMORY")?;
    Ok(db)
}

/// Builds the store under another name first, so that an empty file under the real name always means damage.
fn create(path: &Path, format: Format) -> Result<()> {
    let draft = path.with_extension("new");
    fs::File::options()
        .create(true)
        .write(true)
        .truncate(true)
        .mode(0o600)
        .open(&draft)?;
    let mut db = connect(&draft)?;
    db.pragma_update(None, "page_size", format.page_bytes)?;
    db.execute_batch("PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = MEMORY")?;
    db.pragma_update(
        None,
        "application_id",
        i32::from_be_bytes(format.application),
    )?;
    migrate(&mut db, format, 0)?;
    db.execute_batch("PRAGMA journal_mode = WAL")?;
    drop(db);
    // A log left by a store that was moved away must not be applied to the new one.
    for suffix in ["db-wal", "db-shm"]
        .map(|suffix| path.with_extension(suffix))
        .iter()
        .filter(|file| file.exists())
    {
        fs::rename(suffix, suffix.with_added_extension("old"))?;
    }
    fs::rename(&draft, path)?;
    Ok(files::sync_parent(path)?)
}

/// Reads the header without writing, and gives the file's format version.
fn check(path: &Path, format: Format) -> Result<usize> {
    // SQLite would take an empty file for a new store and delete the log beside it, or take a lost header from that log.
    if fs::metadata(path)?.len() < SMALLEST_PAGE || lacks_header(path)? {
        return Err(
            anyhow!("the file is damaged: it does not start as a database does")
                .hint(format.recovery),
        );
    }
    let db = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    let header = db.query_row(
        "SELECT * FROM pragma_application_id, pragma_user_version",
        [],
        |row| row.try_into(),
    );
    let (application, version): (i32, usize) =
        header.map_err(|error| explain(error.into(), format))?;
    if application.to_be_bytes() != format.application {
        return Err(anyhow!("the file is some other database").hint(format.recovery));
    }
    let known = format.migrations.len();
    if version > known {
        let error = anyhow!(
            "it has format {version}, from a newer Roost, and this one reads up to format {known}"
        );
        return Err(error.hint("run the newer version again; the file has not been changed"));
    }
    Ok(version)
}

/// Looks at the file alone, without its log. SQLite has to do the looking: closing a descriptor of one's own would
/// drop the POSIX locks of this process's other connections, and another process could then delete their log.
fn lacks_header(path: &Path) -> Result<bool> {
    let uri = format!(
        "file:{}?immutable=1",
        percent_encode(path.as_os_str().as_encoded_bytes(), NON_ALPHANUMERIC)
    );
    let db = Connection::open_with_flags(
        uri,
        OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI,
    )?;
    let read = db.query_row("PRAGMA application_id", [], |_| Ok(()));
    Ok(read.is_err_and(|error| error.sqlite_error_code() == Some(ErrorCode::NotADatabase)))
}

/// What SQLite has said, if the error is SQLite's.
pub fn error_code(error: &anyhow::Error) -> Option<ErrorCode> {
    error.downcast_ref::<rusqlite::Error>()?.sqlite_error_code()
}

/// Adds the way back to an error that means damage.
pub fn explain(error: anyhow::Error, format: Format) -> anyhow::Error {
    match error_code(&error) {
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => {
            error.context("the file is damaged").hint(format.recovery)
        }
        _ => error,
    }
}

fn migrate(db: &mut Connection, format: Format, from: usize) -> Result<()> {
    for (done, sql) in format.migrations.iter().enumerate().skip(from) {
        let transaction = db.transaction()?;
        transaction.execute_batch(sql)?;
        transaction.pragma_update(None, "user_version", done + 1)?;
        transaction.commit()?;
    }
    Ok(())
}

/// Writes a consistent copy of a store, even of one that is in use.
pub fn back_up(path: &Path, copy: &Path) -> Result<()> {
    let back_up = || {
        let Some(name) = copy.to_str() else {
            bail!("the path is not UTF-8")
        };
        fs::File::options()
            .create_new(true)
            .write(true)
            .mode(0o600)
            .open(copy)?;
        connect(path)?.execute("VACUUM INTO ?1", [name])?;
        connect(copy)?.execute_batch("PRAGMA journal_mode = WAL")?;
        fs::File::open(copy)?.sync_all()?;
        Ok(files::sync_parent(copy)?)
    };
    back_up().with_context(|| format!("cannot copy {} to {}", path.display(), copy.display()))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    const FORMAT: Format = Format {
        application: *b"Test",
        migrations: &["CREATE TABLE a (n)"],
        page_bytes: 4_096,
        recovery: "mend it",
    };

    #[test]
    #[cfg(target_os = "linux")]
    fn opening_a_store_again_keeps_the_lock_of_the_first_connection() {
        let dir = tempfile::Builder::new()
            .prefix("odd ?#% ")
            .tempdir()
            .unwrap();
        let path = dir.path().join("a.db");
        let first = open(&path, FORMAT).unwrap();
        first.execute_batch("INSERT INTO a VALUES (1)").unwrap();
        drop(open(&path, FORMAT).unwrap());
        let inode = format!(":{} ", fs::metadata(&path).unwrap().ino());
        let mut descriptors = fs::read_dir("/proc/self/fdinfo").unwrap().flatten();
        assert!(
            descriptors
                .any(|it| fs::read_to_string(it.path()).is_ok_and(|info| info.contains(&inode)))
        );
    }

    #[test]
    fn a_store_that_has_lost_its_header_is_refused_and_keeps_its_log() {
        let dir = tempfile::tempdir().unwrap();
        let live = open(&dir.path().join("live.db"), FORMAT).unwrap();
        live.execute_batch("CREATE TABLE b (n)").unwrap();
        let log = fs::read(dir.path().join("live.db-wal")).unwrap();
        let path = dir.path().join("a.db");
        for zeros in [0, 1, 8_192] {
            fs::write(&path, vec![0; zeros])
                .and(fs::write(path.with_extension("db-wal"), &log))
                .unwrap();
            assert!(format!("{:#}", open(&path, FORMAT).unwrap_err()).contains("is damaged"));
            assert!(fs::read(path.with_extension("db-wal")).unwrap() == log);
        }
    }

    #[test]
    fn a_migration_that_fails_leaves_the_old_format_whole() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a.db");
        open(&path, FORMAT).unwrap();
        open(
            &path,
            Format {
                migrations: &["", "DROP TABLE a; nonsense"],
                ..FORMAT
            },
        )
        .unwrap_err();
        open(&path, FORMAT)
            .unwrap()
            .execute_batch("INSERT INTO a VALUES (1)")
            .unwrap();
    }
}
