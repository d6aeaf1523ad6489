//! Running sums over a store's rows, for each login.

use std::fmt::Write;

use rusqlite::Connection;

use super::query::Cached;

/// A temporary table `name (login, amount)`, which triggers keep exact. It is in memory, so it costs the disk nothing.
#[derive(Clone, Copy, Debug)]
pub struct Tally {
    pub name: &'static str,
    pub tables: &'static [&'static str],
    /// SQL for a row's login, and for what it counts as. Both call the row `row`.
    pub login: &'static str,
    pub amount: &'static str,
}

impl Tally {
    /// The first call on a connection reads all rows.
    fn provide(&self, db: &Connection) -> rusqlite::Result<()> {
        let Self {
            name,
            tables,
            login,
            amount,
        } = self;
        let exists = "SELECT 1 FROM sqlite_temp_master WHERE name = ?1";
        if db.first(exists, [name], |_| Ok(()))?.is_some() {
            return Ok(());
        }
        let merge = "ON CONFLICT DO UPDATE SET amount = amount + excluded.amount;";
        let count = |sign: &str, row: &str| {
            format!("INSERT INTO {name} VALUES ({login}, {sign}({amount})) {merge}")
                .replace("row.", row)
        };
        let add = count("+", "new.");
        let subtract = count("-", "old.");
        let mut sql = format!(
            "CREATE TEMP TABLE {name} (login TEXT PRIMARY KEY, amount INTEGER) WITHOUT ROWID;"
        );
        for table in *tables {
            _ = write!(
                sql,
                "INSERT INTO {name} SELECT {login}, {amount} FROM {table} AS row WHERE true {merge}
                 CREATE TEMP TRIGGER {name}_{table}_insert AFTER INSERT ON {table} BEGIN {add} END;
                 CREATE TEMP TRIGGER {name}_{table}_update AFTER UPDATE ON {table} BEGIN {subtract} {add} END;
                 CREATE TEMP TRIGGER {name}_{table}_delete AFTER DELETE ON {table} BEGIN {subtract} END;"
            );
        }
        db.execute_batch(&sql)
    }

    /// Each login that has any, the one with the most first. Call it inside a transaction.
    pub fn read(&self, db: &Connection) -> rusqlite::Result<Vec<(String, u64)>> {
        self.provide(db)?;
        let sql = format!(
            "SELECT * FROM {} WHERE amount > 0 ORDER BY amount DESC",
            self.name
        );
        db.rows(&sql, [], |row| row.try_into())
    }

    /// What one login has, and what all others have.
    pub fn split(&self, db: &Connection, login: &str) -> rusqlite::Result<(u64, u64)> {
        let all = self.read(db)?;
        let sum = |is_own: bool| {
            let picked = all.iter().filter(|(name, _)| (name == login) == is_own);
            picked.map(|(_, amount)| amount).sum()
        };
        Ok((sum(true), sum(false)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tally_equals_the_sums_after_any_changes_and_rollbacks() {
        let tally = Tally {
            name: "sums",
            tables: &["a"],
            login: "row.owner",
            amount: "1 + length(row.content)",
        };
        let db = Connection::open_in_memory().unwrap();
        db.execute_batch("CREATE TABLE a (n INTEGER PRIMARY KEY, owner TEXT, content)")
            .unwrap();
        let mut rng = fastrand::Rng::with_seed(3);
        for round in 0..300 {
            let (n, owner, size) = (rng.u8(..20), rng.u8(..4), rng.u8(..));
            let change = match rng.u8(..3) {
                0 => format!("INSERT OR IGNORE INTO a VALUES ({n}, '{owner}', zeroblob({size}))"),
                1 => format!(
                    "UPDATE a SET owner = '{owner}', content = zeroblob({size}) WHERE n = {n}"
                ),
                _ => format!("DELETE FROM a WHERE n = {n}"),
            };
            db.execute_batch(&format!("BEGIN; {change}")).unwrap();
            if round > 50 {
                let mut tallied = tally.read(&db).unwrap();
                tallied.sort();
                let sums = "SELECT owner, sum(1 + length(content)) FROM a GROUP BY 1";
                assert_eq!(tallied, db.rows(sums, [], |row| row.try_into()).unwrap());
            }
            db.execute_batch(if rng.bool() { "COMMIT" } else { "ROLLBACK" })
                .unwrap();
        }
    }
}
