//! A tensor as its pieces, beside the devices in the colours of the pieces that they hold.
//!
//! A piece's colour is a hue under a shade. They are painted as two layers of stripes, so a picture stays small however
//! many devices it has.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Write;

use indexmap::IndexSet;
use itertools::Itertools;
use maud::{Markup, PreEscaped, html};
use shardwise::plan_file::TablePlan;
use shardwise::{Layout, Mesh, Plan, Shape, Spread};

use crate::words::counted;

const SIZE: f64 = 72.0;
/// Where the devices start.
const RIGHT: f64 = 96.0;
const HUES: u64 = 8;
const SHADES: u64 = 8;
const MOST_BANDS: usize = 128;
/// Larger grids of devices are sampled.
const MOST_CELLS: u64 = 32;

/// One side of a tensor's picture.
struct Side {
    pieces: u64,
    /// Where each ends, as a share of the side, and its piece.
    bands: Vec<(f64, u64)>,
}

/// The distinct pictures of a page.
pub struct Tiles<'a> {
    mesh: Mesh,
    pictures: IndexSet<String>,
    by_layout: HashMap<&'a str, (usize, String)>,
}

impl<'a> Tiles<'a> {
    pub fn new(plan: &'a Plan) -> Self {
        let mesh = plan.stage_mesh().expect("a plan's mesh is valid");
        Self { mesh, pictures: IndexSet::new(), by_layout: HashMap::new() }
    }

    pub fn definitions(&self) -> Markup {
        html! {
            svg.definitions aria-hidden="true" { defs {
                pattern id="partial" width="5" height="5" patternUnits="userSpaceOnUse" patternTransform="rotate(45)" {
                    path d="M1 0v5" stroke="#fff" stroke-width="1.6" {}
                }
                @for (id, picture) in self.pictures.iter().enumerate() { g id=(format!("t{id}")) { (PreEscaped(picture)) } }
            } }
        }
    }

    pub fn tensor(&mut self, title: &str, notation: &'a str) -> Markup {
        if !self.by_layout.contains_key(notation) {
            let Some((shape, layout)) = Shape::parse(notation, &self.mesh) else { return html! {} };
            let id = self.pictures.insert_full(of_layout(&shape, &layout, &self.mesh)).0;
            self.by_layout.insert(notation, (id, caption(&shape, &layout, &self.mesh)));
        }
        let (id, caption) = &self.by_layout[notation];
        figure(*id, title, notation, caption)
    }

    pub fn table(&mut self, title: &str, table: &TablePlan) -> Markup {
        let (blocks, is_by_columns) = (&table.placing.blocks, table.placing.placement == Spread::Columns);
        let ends = blocks.iter().map(|own| match is_by_columns {
            true => own.columns.end as f64 / table.columns as f64,
            false => own.rows.end as f64 / table.rows as f64,
        });
        let cut = match blocks.len() {
            0 => Side::whole(),
            pieces => Side { pieces: pieces as u64, bands: ends.zip(0..).collect() },
        };
        let holders: HashMap<u64, u64> = blocks.iter().map(|own| own.device).zip(0..).collect();
        let piece = |device| {
            let own = if blocks.is_empty() { 0 } else { *holders.get(&device)? };
            Some(if is_by_columns { [0, own] } else { [own, 0] })
        };
        let sides = if is_by_columns { [Side::whole(), cut] } else { [cut, Side::whole()] };
        let id = self.pictures.insert_full(picture(&sides, self.mesh.devices(), piece, false)).0;
        let caption = match blocks.as_slice() {
            [] => "whole on every device".to_owned(),
            [only] => format!("whole on device {}", only.device),
            _ => format!("{} blocks of {}", blocks.len(), if is_by_columns { "columns" } else { "rows" }),
        };
        figure(id, title, &format!("[{}, {}]", table.rows, table.columns), &caption)
    }
}

fn figure(id: usize, title: &str, notation: &str, caption: &str) -> Markup {
    html! {
        figure {
            svg viewBox="0 0 168 72" role="img" aria-label=(caption) { (PreEscaped(format!("<use href=\"#t{id}\"/>"))) }
            figcaption { b { @for word in title.split_inclusive('.') { (word) wbr; } } code { (notation) } (caption) }
        }
    }
}

fn caption(shape: &Shape, layout: &Layout, mesh: &Mesh) -> String {
    let [pieces, copies, terms] =
        [layout.cut_axes(), layout.repeated_axes(), layout.partial_axes()].map(|axes| mesh.group_size(axes));
    let is_even = shape.largest_shard(layout, mesh).saturating_mul(pieces) == shape.elements();
    let local = shape.local(layout, mesh, 0).iter().join("×");
    let facts = [
        (pieces > 1).then(|| format!("{pieces} pieces of {}{local}", if is_even { "" } else { "up to " })),
        (pieces == 1).then(|| "whole".to_owned()),
        (copies > 1)
            .then(|| format!("{}on {}", if pieces > 1 { "each " } else { "" }, counted(copies as usize, "device"))),
        (terms > 1).then(|| format!("a sum of {terms} terms")),
    ];
    facts.into_iter().flatten().join(", ")
}

/// The last dimension runs across, or the last that is cut if several are. The others run down.
fn of_layout(shape: &Shape, layout: &Layout, mesh: &Mesh) -> String {
    let cut = shape.cut_counts(layout, mesh).iter().positions(|&count| count > 1).collect_vec();
    let across = cut.last().copied().filter(|&last| cut.len() > 1 || (last + 1 == shape.rank && last > 0));
    let dimensions =
        [cut.iter().copied().filter(|&own| Some(own) != across).collect_vec(), across.into_iter().collect()];
    let axes = dimensions.each_ref().map(|own| {
        own.iter().flat_map(|&dimension| shape.parts_of(dimension)).flat_map(|part| layout.axes_on(part)).collect_vec()
    });
    let piece = |device| {
        let of_side = |axes: &Vec<usize>| {
            axes.iter().fold(0, |at, &axis| at * mesh.sizes()[axis] + mesh.coordinate(device, axis))
        };
        shape.ranges(layout, mesh, device).iter().all(|own| !own.is_empty()).then(|| axes.each_ref().map(of_side))
    };
    let sides = dimensions.map(|own| Side::of(&own, shape, layout, mesh));
    picture(&sides, mesh.devices(), piece, mesh.group_size(layout.partial_axes()) > 1)
}

impl Side {
    fn whole() -> Self {
        Self { pieces: 1, bands: vec![(1.0, 0)] }
    }

    /// A part that is whole before one that is cut makes the pieces recur, which a few repeats stand for.
    fn of(dimensions: &[usize], shape: &Shape, layout: &Layout, mesh: &Mesh) -> Self {
        // Each band's width, its piece, and how much of the present part it has.
        let (mut bands, mut pieces) = (vec![(1.0, 0, 0)], 1);
        for parts in dimensions.iter().map(|&dimension| shape.parts_of(dimension)) {
            let last_cut = parts.clone().rfind(|&part| layout.pieces(part, mesh) > 1);
            for part in parts.take_while(|&part| Some(part) <= last_cut) {
                let size = shape.part(part).size;
                if layout.pieces(part, mesh) == 1 && bands.len() <= MOST_BANDS / 16 {
                    let repeats = size.min(3) as usize;
                    bands = bands.iter().flat_map(|own| vec![(own.0 / repeats as f64, own.1, 0); repeats]).collect();
                }
                bands.iter_mut().for_each(|own| own.2 = size);
                for count in layout.axes_on(part).into_iter().map(|axis| mesh.sizes()[axis]) {
                    let shown = count.min((MOST_BANDS / bands.len().max(1)).max(1) as u64);
                    bands = bands.into_iter().flat_map(|own| split(own, count, shown)).collect();
                    pieces *= count;
                }
            }
        }
        let ends = bands.into_iter().scan(0.0, |end, (width, piece, _)| {
            *end += width;
            Some((*end, piece))
        });
        Self { pieces, bands: ends.collect() }
    }
}

/// A band cut `count` ways, in `shown` bands of which each goes by its first piece.
fn split((width, piece, length): (f64, u64, u64), count: u64, shown: u64) -> impl Iterator<Item = (f64, u64, u64)> {
    let each = length.div_ceil(count);
    (0..shown).filter_map(move |at| {
        let [first, next] = [at, at + 1].map(|at| at * count / shown);
        let [start, end] = [first, next].map(|own| own.saturating_mul(each).min(length));
        (start < end)
            .then(|| (width * (end - start) as f64 / length as f64, piece * count + first, each.min(end - start)))
    })
}

/// A piece's hue in degrees and its shade in hundredths. Rows differ in hue and columns in shade, and one side alone
/// uses both.
fn colour([row, column]: [u64; 2], [rows, columns]: [u64; 2]) -> [u64; 2] {
    let step = |at: u64, all: u64, most: u64| (at * all.min(most) / all, all.min(most));
    let (hue, shade) = match (rows > 1, columns > 1) {
        (true, true) => (step(row, rows, 2 * HUES), step(column, columns, SHADES)),
        _ => {
            let (at, all) = (row.max(column), rows.max(columns));
            let each = all.div_ceil(HUES);
            (step(at / each, all.div_ceil(each), HUES), step(at % each, each, SHADES))
        }
    };
    [(620 - 320 * hue.0 / hue.1.max(3)) % 360, 70 * shade.0 / shade.1]
}

fn picture(sides: &[Side; 2], devices: u64, piece: impl Fn(u64) -> Option<[u64; 2]>, is_partial: bool) -> String {
    let pieces = sides.each_ref().map(|own| own.pieces);
    let [down, across] = sides.each_ref().map(|own| own.bands.iter().map(|band| band.0 * SIZE).collect_vec());
    let row = |&(_, row): &(f64, u64)| {
        sides[1].bands.iter().map(|&(_, column)| Some(colour([row, column], pieces))).collect()
    };
    let tensor = grid(&down, &across, &sides[0].bands.iter().map(row).collect_vec());

    let columns = (1..=devices).find(|&own| devices.is_multiple_of(own) && own * own >= devices).unwrap_or(1);
    let [rows, shown] = [devices / columns, columns].map(|own| own.min(MOST_CELLS));
    let device = |row: u64, column: u64| row * (devices / columns) / rows * columns + column * columns / shown;
    let cells = (0..rows).map(|row| (0..shown).map(|at| Some(colour(piece(device(row, at))?, pieces))).collect());
    let cell = SIZE / shown as f64;
    let height = if shown <= 8 * rows { cell } else { SIZE / 8.0 };
    let ends = |count: u64, size: f64| (1..=count).map(|at| at as f64 * size).collect_vec();
    let markup = html! {
        (tensor)
        path.arrow d="M78 36h11m-4-4l4 4-4 4" {}
        g transform=(format!("translate({RIGHT} {:.1})", (SIZE - rows as f64 * height) / 2.0)) {
            (grid(&ends(rows, height), &ends(shown, cell), &cells.collect_vec()))
            @if is_partial {
                rect width=(SIZE) height=(format!("{:.1}", rows as f64 * height)) fill="url(#partial)" opacity=".6" {}
            }
            @if shown <= 4 {
                @for at in 0..devices {
                    text.rank x=(((at % shown) as f64 + 0.5) * cell) y=(((at / shown) as f64 + 0.5) * cell) { (at) }
                }
            }
        }
    };
    markup.into_string()
}

/// `down` and `across` are where the rows and the columns end. A cell with no colour is empty.
fn grid(down: &[f64], across: &[f64], cells: &[Vec<Option<[u64; 2]>>]) -> Markup {
    let edge = |ends: &[f64], at: usize| at.checked_sub(1).map_or(0.0, |before| (ends[before] * 10.0).round() / 10.0);
    let layer = |which: usize| {
        let mut paths = BTreeMap::<u64, String>::new();
        let rows = cells.iter().map(|row| row.iter().map(|cell| cell.map(|own| own[which])).collect_vec());
        let mut top = 0;
        for (height, row) in rows.dedup_with_count() {
            let mut left = 0;
            for (width, value) in row.into_iter().dedup_with_count() {
                let [x, right, y, bottom] =
                    [edge(across, left), edge(across, left + width), edge(down, top), edge(down, top + height)];
                value
                    .into_iter()
                    .for_each(|own| _ = write!(paths.entry(own).or_default(), "M{x} {y}H{right}V{bottom}H{x}z"));
                left += width;
            }
            top += height;
        }
        paths
    };
    let (width, height) = (edge(across, across.len()), edge(down, down.len()));
    let inner = |ends: &[f64]| (1..ends.len()).filter(|_| ends.len() <= 24).map(|at| edge(ends, at)).collect_vec();
    let lines = inner(down).into_iter().map(|y| format!("M0 {y}H{width}"));
    let lines: String = lines.chain(inner(across).into_iter().map(|x| format!("M{x} 0V{height}"))).collect();
    html! {
        rect.empty width=(width) height=(height) {}
        @for (hue, path) in layer(0) { path fill=(format!("oklch(.64 .14 {hue})")) d=(path) {} }
        @for (shade, path) in layer(1).into_iter().filter(|own| own.0 > 0) {
            path fill="#fff" opacity=(shade as f64 / 100.0) d=(path) {}
        }
        @if !lines.is_empty() { path.seams d=(lines) {} }
    }
}
