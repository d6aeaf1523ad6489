//! Tables that fit the terminal, whatever a box has put in their cells.

use anstyle::Style;
use roost_text::printable;

use crate::terminal::{self, DIM, fit, width_of};

const GAP: &str = "  ";
/// No column is squeezed below this.
const NARROWEST: usize = 6;

/// Where nothing limits the width, a longer cell sticks out of its column, and does not widen the other rows.
const WIDEST_ALIGNED: usize = 80;

pub(crate) struct Cell(String, Style);

impl Cell {
    pub(crate) fn styled(text: impl ToString, style: Style) -> Self {
        Self(printable(&text.to_string()).into_owned(), style)
    }

    pub(crate) fn or_empty(text: Option<impl ToString>) -> Self {
        text.map_or("".into(), Self::from)
    }
}

impl<T: ToString> From<T> for Cell {
    fn from(text: T) -> Self {
        Self::styled(text, Style::new())
    }
}

/// The table's lines. A column without content is left out; the widest are cut, and then the last are dropped, to fit.
pub(crate) fn render<const N: usize>(
    heads: [&str; N],
    rows: impl IntoIterator<Item = [Cell; N]>,
) -> Vec<String> {
    let rows: Vec<_> = [heads.map(|head| Cell::styled(head, DIM))].into_iter().chain(rows).collect();
    let has_content = |column: &usize| rows[1..].iter().any(|row| !row[*column].0.is_empty());
    let room = terminal::size().0;
    let is_unlimited = room == usize::MAX;
    let natural = |column: usize| {
        let widths = rows.iter().map(|row| width_of(&row[column].0));
        (column, widths.filter(|&width| !is_unlimited || width <= WIDEST_ALIGNED).max().unwrap_or(0))
    };
    let mut columns: Vec<_> = (0..N).filter(has_content).map(natural).collect();
    while columns.iter().map(|(_, width)| width + GAP.len()).sum::<usize>().saturating_sub(GAP.len()) > room {
        let several = columns.len() > 1;
        // The first column names the row, and is what one types next.
        match columns.iter_mut().skip(1).map(|(_, width)| width).filter(|width| **width > NARROWEST).max() {
            Some(widest) => *widest = (*widest - 1).min(room),
            None if several => _ = columns.pop(),
            None => columns[0].1 = room,
        }
    }
    let line = |row: &[Cell; N]| {
        let cells = columns.iter().map(|&(column, width)| {
            let (text, style) = (fit(&row[column].0, if is_unlimited { room } else { width }), row[column].1);
            let styled = if text.is_empty() { String::new() } else { format!("{style}{text}{style:#}") };
            styled + &" ".repeat(width.saturating_sub(width_of(&text)))
        });
        cells.collect::<Vec<_>>().join(GAP).trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

/// Prints a list as JSON lines or as a table. `nothing` is said in place of an empty table.
pub(crate) fn print<T: serde::Serialize, const N: usize>(
    json: bool,
    items: &[T],
    nothing: &str,
    heads: [&str; N],
    row: impl Fn(&T) -> [Cell; N],
) {
    match items {
        _ if json => terminal::json_lines(items),
        [] => terminal::note(nothing),
        _ => terminal::say(render(heads, items.iter().map(row)).join("\n")),
    }
}
