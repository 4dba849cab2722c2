//! The tables as a graph: each job stands to the right of those that it depends on.

use lakemark_core::{
    config::{Settings, in_dependency_order},
    ports::Time,
};

use super::{Facts, escape};
use crate::terminal::{age, count};

const WIDTH: usize = 220;
const HEIGHT: usize = 76;
const COLUMN: usize = WIDTH + 70;
const ROW: usize = HEIGHT + 18;
/// What fits in a box. Its tooltip has the whole name.
const NAME_CHARS: usize = 24;

/// `settings` has one for each of `jobs`. Empty if no job depends on another.
pub(super) fn graph(settings: &[&Settings], jobs: &[Facts], now: Time) -> String {
    let inputs = |job: usize| {
        (0..jobs.len()).filter(move |&other| settings[job].depends_on(settings[other]))
    };
    // The column and the row of each job.
    let mut places = vec![(0, 0); jobs.len()];
    let mut heights = Vec::new();
    for job in in_dependency_order(settings) {
        let column = inputs(job).map(|input| places[input].0 + 1).max().unwrap_or(0);
        heights.resize(heights.len().max(column + 1), 0);
        places[job] = (column, heights[column]);
        heights[column] += 1;
    }
    if heights.len() < 2 {
        return String::new();
    }

    let corner = |job: usize| (places[job].0 * COLUMN + 1, places[job].1 * ROW + 1);
    let edge = |from: usize, to: usize| {
        let ((x1, y1), (x2, y2)) = (corner(from), corner(to));
        let (x1, y1, y2) = (x1 + WIDTH, y1 + HEIGHT / 2, y2 + HEIGHT / 2);
        let bend = x2 - (COLUMN - WIDTH) / 2;
        format!("<path d=\"M{x1} {y1}C{bend} {y1} {bend} {y2} {x2} {y2}m-7 -4l7 4l-7 4\"/>")
    };
    let edges: String =
        (0..jobs.len()).flat_map(|job| inputs(job).map(move |input| edge(input, job))).collect();
    let boxes: String =
        jobs.iter().enumerate().map(|(index, job)| node(job, corner(index), now)).collect();
    format!(
        "<section class=graph><h2>Tables</h2><svg width={} height={}>{edges}{boxes}</svg></section>",
        heights.len() * COLUMN,
        heights.iter().max().unwrap_or(&1) * ROW
    )
}

fn node(job: &Facts, (x, y): (usize, usize), now: Time) -> String {
    let name = escape(&job.status.job);
    let short = escape(&job.status.job.chars().take(NAME_CHARS).collect::<String>());
    let (class, health) = super::health(&job.status);
    let broken = job.broken_rules();
    let rules = match broken.values().sum() {
        _ if broken.is_empty() => String::new(),
        0 => "no rule broken".to_owned(),
        rows => format!("rules broken {}", count(rows, "time")),
    };
    format!(
        "<a href=\"#{name}\"><g class={class} transform=\"translate({x} {y})\"><title>{name}</title>\
         <rect width={WIDTH} height={HEIGHT} rx=6 /><text class=name x=12 y=22>{short}</text>\
         <text x=12 y=43>{health}; rows {}</text><text x=12 y=62>{rules}</text></g></a>",
        age(job.status.loaded_at, now)
    )
}
