//! The screen.

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line as Text, Span};
use ratatui::widgets::{Paragraph, RenderDirection, Row, Sparkline, Table, Wrap};

use super::rates::{Level, Line, Rates};
use super::{View, units};
use crate::status::sections::Unit::{self, Bytes, Count, Nanoseconds};
use crate::status::sections::title;

const MAX_NAME: u16 = 26;
/// The charts are left out of a lower screen.
const CHARTS_FROM: u16 = 16;

struct Column {
    heading: &'static str,
    unit: Unit,
    value: fn(&Rates) -> Option<f64>,
    /// The narrowest screen that has it.
    from: u16,
    /// Its colour when it is not zero.
    alarm: Option<Color>,
}

const fn column(
    heading: &'static str,
    unit: Unit,
    from: u16,
    value: fn(&Rates) -> Option<f64>,
) -> Column {
    Column { heading, unit, value, from, alarm: None }
}

const fn trouble(heading: &'static str, colour: Color, value: fn(&Rates) -> Option<f64>) -> Column {
    Column { alarm: Some(colour), ..column(heading, Count, 80, value) }
}

const COLUMNS: [Column; 11] = [
    column("TX/s", Count, 0, |rates| Some(rates.messages_sent)),
    column("TX B/s", Bytes, 0, |rates| Some(rates.bytes_sent)),
    column("RX/s", Count, 96, |rates| Some(rates.messages_received)),
    column("RX B/s", Bytes, 90, |rates| Some(rates.bytes_received)),
    column("P50", Nanoseconds, 52, |rates| rates.percentile(50.0)),
    column("P99", Nanoseconds, 44, |rates| rates.percentile(99.0)),
    column("P99.9", Nanoseconds, 104, |rates| rates.percentile(99.9)),
    trouble("RNR/s", Color::Yellow, |rates| Some(rates.rnr_waits)),
    trouble("RETRY/s", Color::Red, |rates| Some(rates.retries)),
    trouble("DROP/s", Color::Red, |rates| Some(rates.drops)),
    trouble("THROT/s", Color::Magenta, |rates| rates.throttled),
];

impl Column {
    fn width(&self) -> u16 {
        let digits = match self.unit {
            Count => 5,
            Nanoseconds => 7,
            Bytes => 8,
        };
        (self.heading.len() as u16).max(digits)
    }

    fn cell(&self, rates: &Rates) -> Text<'static> {
        let cell = match ((self.value)(rates), self.alarm) {
            (None, _) => "-".dim(),
            (Some(0.0), _) => "0".dim(),
            (Some(value), None) => units::show(value, self.unit).into(),
            (Some(value), Some(colour)) => units::show(value, self.unit).fg(colour).bold(),
        };
        cell.into_right_aligned_line()
    }
}

pub fn screen(frame: &mut Frame<'_>, view: &mut View) {
    let charts = if frame.area().height >= CHARTS_FROM { 4 } else { 0 };
    let [top, charts, body, bottom] =
        Layout::vertical([Length(1), Length(charts), Fill(1), Length(1)]).areas(frame.area());
    view.page = view.page.min(view.interval.sections().count());
    view.height = body.height.saturating_sub(1).into();
    frame.render_widget(summary(view), top);
    draw_charts(frame, view, charts);
    let section = view.page.checked_sub(1).and_then(|page| view.interval.sections().nth(page));
    let rows = match (&view.trouble, section.map(|section| view.interval.table(section))) {
        (Some(why), _) => {
            frame.render_widget(Paragraph::new(why.as_str()).red().wrap(Wrap { trim: true }), body);
            0
        }
        (None, Some(table)) => draw_section(frame, view, &table, body),
        (None, None) => draw_traffic(frame, view, body),
    };
    frame.render_widget(keys(view, rows), bottom);
}

fn summary(view: &View) -> Text<'static> {
    let mut spans = vec!["cordage ".bold()];
    let pages = ["Traffic".to_owned()].into_iter().chain(view.interval.sections().map(title));
    for (page, name) in pages.enumerate() {
        let tab = Span::from(format!(" {name} "));
        spans.push(if page == view.page { tab.reversed() } else { tab });
    }
    let processes = view.interval.processes();
    let pairs: usize = processes.iter().map(|process| process.queue_pairs.len()).sum();
    let plural = |count, ending| if count == 1 { "" } else { ending };
    let (count, kind) = (processes.len(), if view.interval.is_managed() { "managed " } else { "" });
    let (es, s) = (plural(count, "es"), plural(pairs, "s"));
    spans.push(format!(" {count} process{es}, {pairs} queue pair{s}").into());
    spans.push(format!(" on {kind}{}", view.fabric).dim());
    spans.into()
}

fn draw_charts(frame: &mut Frame<'_>, view: &View, area: Rect) {
    let halves: [Rect; 2] = Layout::horizontal([Fill(1); 2]).spacing(2).areas(area);
    let charts = [(Bytes, "/s", Color::Cyan), (Count, " messages/s", Color::Green)];
    for (index, (unit, per, colour)) in charts.into_iter().enumerate() {
        let [label, bars, _] =
            Layout::vertical([Length(1), Fill(1), Length(1)]).areas(halves[index]);
        let values: Vec<_> =
            view.history.iter().take(bars.width.into()).map(|it| it[index]).collect();
        let show = |value: Option<&u64>| units::show(value.copied().unwrap_or(0) as f64, unit);
        let peak = format!("  peak {}", show(values.iter().max()));
        let latest = format!("{}{per}", show(values.first()));
        frame.render_widget(Text::from(vec![latest.fg(colour).bold(), peak.dim()]), label);
        // The widget multiplies its data, and a tenant can report any count.
        let data = values.iter().map(|value| u64::min(*value, 1 << 56));
        let chart = Sparkline::default().data(data).direction(RenderDirection::RightToLeft);
        frame.render_widget(chart.fg(colour), bars);
    }
}

/// The rows that the screen has room for.
fn visible<'a, T>(view: &mut View, rows: &'a [T]) -> impl Iterator<Item = &'a T> + use<'a, T> {
    view.scroll = view.scroll.min(rows.len().saturating_sub(view.height));
    rows.iter().skip(view.scroll).take(view.height)
}

fn draw_traffic(frame: &mut Frame<'_>, view: &mut View, area: Rect) -> usize {
    let columns: Vec<_> = COLUMNS.iter().filter(|column| column.from <= area.width).collect();
    let left = area.width.saturating_sub(columns.iter().map(|column| column.width() + 1).sum());
    let name = left.min(MAX_NAME);
    let detail = left.saturating_sub(name + 1);
    let row = |line: &Line| {
        let name = Span::from(format!("{:1$}{2}", "", line.level as usize, line.name));
        let name = match line.level {
            Level::Tenant => name.cyan(),
            _ => name,
        };
        let figures = columns.iter().map(|column| column.cell(&line.rates));
        let detail = format!(" {}", line.detail).dim().into();
        let row = Row::new([name.into()].into_iter().chain(figures).chain([detail]));
        if line.level == Level::Tenant { row.bold() } else { row }
    };
    let lines = view.interval.lines(view.depth, view.order);
    let shown = if detail > 0 { columns.len() + 2 } else { columns.len() + 1 };
    let widths = [name].into_iter().chain(columns.iter().map(|it| it.width())).chain([detail]);
    let headings = columns.iter().map(|column| Text::from(column.heading).right_aligned());
    let headings = Row::new(["NAME".into()].into_iter().chain(headings));
    let table = Table::new(visible(view, &lines).map(row), widths.take(shown));
    frame.render_widget(table.header(headings.style(Style::new().reversed())), area);
    lines.len()
}

fn draw_section(
    frame: &mut Frame<'_>,
    view: &mut View,
    table: &[Vec<String>],
    area: Rect,
) -> usize {
    let width = |column: usize| {
        let cells = table.iter().filter_map(|row| row.get(column));
        cells.map(|cell| Span::from(cell).width()).max().unwrap_or(0).min(48) as u16
    };
    let row = |cells: &Vec<String>| Row::new(cells.clone());
    let widget = Table::new(visible(view, &table[1..]).map(row), (0..table[0].len()).map(width));
    frame.render_widget(widget.column_spacing(2).header(row(&table[0]).reversed()), area);
    table.len() - 1
}

fn keys(view: &View, rows: usize) -> Text<'static> {
    let mut keys = vec![("q", "quit".to_owned())];
    if view.interval.sections().next().is_some() {
        keys.push(("tab", "page".into()));
    }
    if view.page == 0 {
        keys.extend([("1 2 3", "depth".into()), ("s", format!("sort: {}", view.order.name()))]);
    }
    keys.push(("p", if view.paused { "PAUSED" } else { "pause" }.into()));
    if rows > view.height {
        keys.push(("↑↓", format!("{}-{} of {rows}", view.scroll + 1, view.scroll + view.height)));
    }
    keys.into_iter().flat_map(|(key, what)| [key.bold(), format!(" {what}  ").dim()]).collect()
}
