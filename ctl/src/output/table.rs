//! Tables that fit the terminal, whatever a box has put in their cells.

use anstyle::Style;
use console::{Alignment, measure_text_width, pad_str, truncate_str};
use roost_text::printable;

use super::terminal::{self, DIM};

const GAP: &str = "  ";
/// No column is squeezed below this.
const NARROWEST: usize = 6;

/// Where nothing limits the width, a longer cell sticks out of its column, and does not widen the other rows.
const WIDEST_ALIGNED: usize = 80;

pub(crate) struct Cell {
    text: String,
    style: Style,
}

struct Column {
    index: usize,
    width: usize,
}

impl Cell {
    pub(crate) fn styled(text: impl ToString, style: Style) -> Self {
        Self {
            text: printable(&text.to_string()).into_owned(),
            style,
        }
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
    let rows: Vec<_> = [heads.map(|head| Cell::styled(head, DIM))]
        .into_iter()
        .chain(rows)
        .collect();
    let room = terminal::width();
    let has_content = |index: &usize| rows[1..].iter().any(|row| !row[*index].text.is_empty());
    let natural = |index: usize| {
        let widths = rows.iter().map(|row| measure_text_width(&row[index].text));
        let aligned = widths.filter(|&width| room.is_some() || width <= WIDEST_ALIGNED);
        Column {
            index,
            width: aligned.max().unwrap_or(0),
        }
    };
    let mut columns: Vec<_> = (0..N).filter(has_content).map(natural).collect();
    if let Some(room) = room {
        squeeze(&mut columns, room);
    }
    let line = |row: &[Cell; N]| {
        let cells = columns.iter().map(|&Column { index, width }| {
            let Cell { text, style } = &row[index];
            let text = if room.is_some() {
                truncate_str(text, width, "…")
            } else {
                text.into()
            };
            let styled = if text.is_empty() {
                String::new()
            } else {
                format!("{style}{text}{style:#}")
            };
            pad_str(&styled, width, Alignment::Left, None).into_owned()
        });
        cells.collect::<Vec<_>>().join(GAP).trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

fn squeeze(columns: &mut Vec<Column>, room: usize) {
    while columns
        .iter()
        .map(|column| column.width + GAP.len())
        .sum::<usize>()
        > room + GAP.len()
    {
        let has_several = columns.len() > 1;
        // The first column names the row, and is what one types next.
        let widths = columns.iter_mut().skip(1).map(|column| &mut column.width);
        match widths.filter(|width| **width > NARROWEST).max() {
            Some(widest) => *widest = (*widest - 1).min(room),
            None if has_several => _ = columns.pop(),
            None => columns[0].width = room,
        }
    }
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
