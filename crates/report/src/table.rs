//! Text in aligned columns.

use itertools::Itertools;

/// Names come from users' files, so their control characters are shown and not sent to the terminal.
pub fn plain(text: &str) -> String {
    text.chars().map(|own| if own.is_control() { own.escape_default().to_string() } else { own.to_string() }).collect()
}

pub fn row<const N: usize>(cells: [&str; N]) -> Vec<String> {
    cells.map(str::to_owned).into()
}

pub fn table(rows: &[Vec<String>]) -> String {
    let rows = rows.iter().map(|row| row.iter().map(|cell| plain(cell)).collect_vec()).collect_vec();
    let width = |column: usize| rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max();
    let widths = (0..).map_while(width).collect_vec();
    let line = |row: &Vec<String>| {
        row.iter()
            .zip(&widths)
            .map(|(cell, &width)| cell.clone() + &" ".repeat(width - cell.chars().count()))
            .join("   ")
    };
    rows.iter().map(|row| line(row).trim_end().to_owned() + "\n").collect()
}
