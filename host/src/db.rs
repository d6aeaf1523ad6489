//! SQLite stores: opened the same way everywhere, versioned, and durable at each commit.

mod query;
mod thread;

use std::{fs, os::unix::fs::OpenOptionsExt, path::Path, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use rusqlite::{Connection, OpenFlags};

pub use self::{
    query::{Cached, Columns, cbor},
    thread::{Db, transact},
};
use crate::{files, report::Hinted};

/// The format of one store.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    /// Four letters in SQLite's `application_id`, so that one store is never taken for another.
    pub application: [u8; 4],
    /// The SQL that leads from each version to the next. Its length is the current version, kept in `user_version`.
    pub migrations: &'static [&'static str],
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
    anyhow::ensure!(!db.is_readonly(rusqlite::MAIN_DB)?, "the file or its disk is read-only");
    db.busy_timeout(Duration::from_secs(30))?;
    db.set_prepared_statement_cache_capacity(48);
    // FULL makes SQLite fsync the log at every commit. `fullfsync` is what macOS needs for the same.
    db.execute_batch(
        "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA journal_size_limit = 8388608",
    )?;
    Ok(db)
}

/// Builds the store under another name first, so that an empty file under the real name always means damage.
fn create(path: &Path, format: Format) -> Result<()> {
    let draft = path.with_extension("new");
    fs::File::options().create(true).write(true).truncate(true).mode(0o600).open(&draft)?;
    let mut db = connect(&draft)?;
    db.execute_batch("PRAGMA journal_mode = MEMORY")?;
    db.pragma_update(None, "application_id", i32::from_be_bytes(format.application))?;
    migrate(&mut db, format, 0)?;
    db.execute_batch("PRAGMA journal_mode = WAL")?;
    drop(db);
    // A log left by a store that was moved away must not be applied to the new one.
    for suffix in
        ["db-wal", "db-shm"].map(|suffix| path.with_extension(suffix)).iter().filter(|file| file.exists())
    {
        fs::rename(suffix, suffix.with_added_extension("old"))?;
    }
    fs::rename(&draft, path)?;
    Ok(files::sync_parent(path)?)
}

/// Reads the header without writing, and gives the file's format version.
fn check(path: &Path, format: Format) -> Result<usize> {
    // SQLite would take a file without its header for a new store, and delete the log beside it.
    let mut magic = [0; 16];
    if std::io::Read::read_exact(&mut fs::File::open(path)?, &mut magic).is_err()
        || &magic != b"SQLite format 3\0"
    {
        return Err(
            anyhow!("the file is damaged: it does not start as a database does").hint(format.recovery)
        );
    }
    let db = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    let header =
        db.query_row("SELECT * FROM pragma_application_id, pragma_user_version", [], |row| row.try_into());
    let (application, version): (i32, usize) = header.map_err(|error| explain(error.into(), format))?;
    if application.to_be_bytes() != format.application {
        return Err(anyhow!("the file is some other database").hint(format.recovery));
    }
    let known = format.migrations.len();
    if version > known {
        let error =
            anyhow!("it has format {version}, from a newer Roost, and this one reads up to format {known}");
        return Err(error.hint("run the newer version again; the file has not been changed"));
    }
    Ok(version)
}

/// Adds the way back to an error that means damage.
pub fn explain(error: anyhow::Error, format: Format) -> anyhow::Error {
    use rusqlite::ErrorCode::{DatabaseCorrupt, NotADatabase};
    match error.downcast_ref::<rusqlite::Error>().and_then(rusqlite::Error::sqlite_error_code) {
        Some(DatabaseCorrupt | NotADatabase) => error.context("the file is damaged").hint(format.recovery),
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
        let Some(name) = copy.to_str() else { bail!("the path is not UTF-8") };
        fs::File::options().create_new(true).write(true).mode(0o600).open(copy)?;
        connect(path)?.execute("VACUUM INTO ?1", [name])?;
        connect(copy)?.execute_batch("PRAGMA journal_mode = WAL")?;
        fs::File::open(copy)?.sync_all()?;
        Ok(files::sync_parent(copy)?)
    };
    back_up().with_context(|| format!("cannot copy {} to {}", path.display(), copy.display()))
}

/// The bytes that a store's rows take up.
pub fn used_bytes(db: &Connection) -> rusqlite::Result<u64> {
    let pragma = |sql| db.prepare_cached(sql)?.query_row([], |row| row.get::<_, u64>(0));
    Ok((pragma("PRAGMA page_count")? - pragma("PRAGMA freelist_count")?) * pragma("PRAGMA page_size")?)
}
