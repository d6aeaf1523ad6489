//! The table `boot`, which gives the stamps in a store their meaning.

use rusqlite::{
    Connection, ToSql,
    types::{Assign, FromSql, FromSqlResult, ValueRef},
};

use super::query::Cached;
use crate::clock::{BOOT_ID, Boot, Clock, Reading, Stamp};

pub fn load_clock(db: &Connection) -> rusqlite::Result<Clock> {
    let boots = db.rows(
        "SELECT number, id, date, lasted, began FROM boot ORDER BY number",
        [],
        |row| {
            Ok(Boot {
                number: row.get(0)?,
                id: row.get(1)?,
                date: row.get(2)?,
                lasted: row.get(3)?,
                began: row.get(4)?,
            })
        },
    )?;
    Ok(Clock::resume(boots, &BOOT_ID, Reading::take()))
}

/// Writes nothing if the store has it already.
pub fn save_boot(db: &Connection, boot: &Boot) -> rusqlite::Result<usize> {
    let sql = "INSERT INTO boot (number, id, date, lasted, began) VALUES (?1, ?2, ?3, ?4, ?5)
               ON CONFLICT DO UPDATE SET date = ?3, lasted = ?4 WHERE lasted < ?4 OR lasted = ?4 AND date IS NOT ?3";
    db.run(
        sql,
        (boot.number, &boot.id, boot.date, boot.lasted, boot.began),
    )
}

impl ToSql for Stamp {
    fn to_sql(&self, parameter: Assign<'_>) -> rusqlite::Result<()> {
        self.0.to_sql(parameter)
    }
}

impl FromSql for Stamp {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        i64::column_result(value).map(Self)
    }
}
