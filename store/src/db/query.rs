//! Shorthands for statements and columns.

use rusqlite::{Connection, types::Type};

/// Statements that are prepared once for each connection.
pub trait Cached {
    fn run(&self, sql: &str, params: impl rusqlite::Params) -> rusqlite::Result<usize>;

    fn rows<T>(
        &self,
        sql: &str,
        params: impl rusqlite::Params,
        read: impl FnMut(&rusqlite::Row<'_>) -> rusqlite::Result<T>,
    ) -> rusqlite::Result<Vec<T>>;

    fn first<T>(
        &self,
        sql: &str,
        params: impl rusqlite::Params,
        read: impl FnOnce(&rusqlite::Row<'_>) -> rusqlite::Result<T>,
    ) -> rusqlite::Result<Option<T>>;
}

impl Cached for Connection {
    fn run(&self, sql: &str, params: impl rusqlite::Params) -> rusqlite::Result<usize> {
        self.prepare_cached(sql)?.execute(params)
    }

    fn rows<T>(
        &self,
        sql: &str,
        params: impl rusqlite::Params,
        read: impl FnMut(&rusqlite::Row<'_>) -> rusqlite::Result<T>,
    ) -> rusqlite::Result<Vec<T>> {
        self.prepare_cached(sql)?.query_map(params, read)?.collect()
    }

    fn first<T>(
        &self,
        sql: &str,
        params: impl rusqlite::Params,
        read: impl FnOnce(&rusqlite::Row<'_>) -> rusqlite::Result<T>,
    ) -> rusqlite::Result<Option<T>> {
        rusqlite::OptionalExtension::optional(self.prepare_cached(sql)?.query_row(params, read))
    }
}

/// Columns that hold one of Roost's own types.
pub trait Columns {
    /// A text column, parsed. `None` for NULL.
    fn parsed_or_null<T: std::str::FromStr<Err = roost_proto::Invalid>>(
        &self,
        index: usize,
    ) -> rusqlite::Result<Option<T>>;

    fn parsed<T: std::str::FromStr<Err = roost_proto::Invalid>>(
        &self,
        index: usize,
    ) -> rusqlite::Result<T> {
        self.parsed_or_null(index)?
            .ok_or(rusqlite::Error::InvalidColumnType(
                index,
                String::new(),
                Type::Null,
            ))
    }

    /// A blob column that holds CBOR. NULL reads as CBOR's null.
    fn cbor<T: serde::de::DeserializeOwned>(&self, index: usize) -> rusqlite::Result<T>;
}

impl Columns for rusqlite::Row<'_> {
    fn parsed_or_null<T: std::str::FromStr<Err = roost_proto::Invalid>>(
        &self,
        index: usize,
    ) -> rusqlite::Result<Option<T>> {
        let parsed = self
            .get_ref(index)?
            .as_str_or_null()?
            .map(str::parse)
            .transpose();
        parsed.map_err(|error| {
            rusqlite::Error::FromSqlConversionFailure(index, Type::Text, Box::new(error))
        })
    }

    fn cbor<T: serde::de::DeserializeOwned>(&self, index: usize) -> rusqlite::Result<T> {
        let decoded = roost_proto::Encoding::Cbor
            .decode(self.get_ref(index)?.as_blob_or_null()?.unwrap_or(b"\xf6"));
        decoded.map_err(|error| {
            rusqlite::Error::FromSqlConversionFailure(index, Type::Blob, Box::new(error))
        })
    }
}

/// The value of a column that [`Columns::cbor`] reads.
pub fn cbor(value: &impl serde::Serialize) -> Vec<u8> {
    roost_proto::Encoding::Cbor.encode(value)
}
