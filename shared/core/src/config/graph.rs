//! Which jobs read or wait for the tables of which.

use super::{Settings, Upstream};

impl Upstream {
    /// An Iceberg table in Glue may be named by its folder, or by its name there.
    fn is_of(&self, job: &Settings) -> bool {
        self.data_root == job.target || self.log_root == job.log_root()
    }
}

impl Settings {
    /// Whether it reads the table of `other`, or waits for it.
    pub fn depends_on(&self, other: &Self) -> bool {
        let awaited = self.triggers.on_update.iter().flat_map(|update| &update.tables);
        let is_of_member = |table: &Upstream| {
            let own = table
                .name
                .strip_prefix(&other.name)
                .or(table.name.strip_prefix(&other.ledger_name));
            other.is_family() && own.is_some_and(|own| own.starts_with('.'))
        };
        let mut tables = awaited.chain(self.inputs());
        tables.any(|table| table.is_of(other) || is_of_member(table))
    }

    /// Whether its rows are made from those of the table of `other`.
    pub fn reads(&self, other: &Self) -> bool {
        self.inputs().any(|table| table.is_of(other))
    }

    /// Whether that table is its source, and its own columns mean what they do there.
    pub(crate) fn copies(&self, other: &Self) -> bool {
        let is_plain = self.shaping.sql.is_none() && self.shaping.transforms.is_empty();
        is_plain && self.upstream().is_some_and(|table| table.is_of(other))
    }

    /// Whether it joins that table to the rows of its source, once and for all.
    pub(crate) fn looks_up(&self, other: &Self) -> bool {
        let mut tables = self.shaping.sql.iter().flat_map(|sql| &sql.tables);
        !self.is_derived() && tables.any(|table| table.is_of(other))
    }
}

/// The indexes of `jobs`, each after those that it depends on. A checked config has no cycle.
pub fn in_dependency_order(jobs: &[&Settings]) -> Vec<usize> {
    Search::of(jobs).cleared
}

/// The names along a chain of jobs in which each depends on the next, ending where it began.
pub(super) fn find_cycle(jobs: &[Settings]) -> Option<Vec<&str>> {
    let path = Search::of(&jobs.iter().collect::<Vec<_>>()).path;
    let last = path.last()?;
    let cycle = path.iter().skip_while(|job| *job != last);
    Some(cycle.map(|&job| jobs[job].name.as_str()).collect())
}

/// A depth-first search, from each job to those upstream of it.
#[derive(Default)]
struct Search {
    /// If there is a cycle, this leads to it and round it.
    path: Vec<usize>,
    /// The jobs that are known to lead to no cycle.
    cleared: Vec<usize>,
}

impl Search {
    fn of(jobs: &[&Settings]) -> Self {
        let mut search = Self::default();
        (0..jobs.len()).any(|job| search.finds_cycle_from(job, jobs));
        search
    }

    fn finds_cycle_from(&mut self, job: usize, jobs: &[&Settings]) -> bool {
        if self.cleared.contains(&job) {
            return false;
        }
        let is_repeat = self.path.contains(&job);
        self.path.push(job);
        let mut upstream = (0..jobs.len()).filter(|&other| jobs[job].depends_on(jobs[other]));
        if is_repeat || upstream.any(|other| self.finds_cycle_from(other, jobs)) {
            return true;
        }
        self.path.pop();
        self.cleared.push(job);
        false
    }
}
