//! Tables for people.

/// Rows, the first of which is the headings, in columns. Each line starts with `indent`.
pub fn aligned(indent: &str, rows: &[Vec<String>]) -> String {
    let width = |at| rows.iter().filter_map(|row| row.get(at)).map(String::as_str).map(len).max();
    let widths: Vec<_> = (0..).map_while(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  "));
        format!("{indent}{}", cells.collect::<String>()).trim_end().replace(char::is_control, " ")
    };
    rows.iter().map(|row| line(row) + "\n").collect()
}

fn len(cell: &str) -> usize {
    cell.chars().count()
}

/// The same for rows of one length.
pub fn table<const N: usize>(
    indent: &str,
    headings: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let rows = [headings.map(String::from)].into_iter().chain(rows);
    aligned(indent, &rows.map(Vec::from).collect::<Vec<_>>())
}
