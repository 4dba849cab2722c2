//! Where each table stands in the log, and whether the log can bring it up to date from there.

use serde::{Deserialize, Serialize};

use super::Capture;
use crate::{
    Deadline, Error, Result,
    config::Rows,
    ingest::Loader,
    ledger::{Head, SlotHold, SlotState},
    model::{digest::digest, error::shell_word},
    ports::{Layout, LoggedColumn, LoggedTable, Lsn, Storage, TableName, Visibility},
};

/// A table's bookmark, as its source checkpoint stores it.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Cursor {
    /// See [`SlotState::generation`].
    pub(super) generation: String,
    /// The table has every transaction before this.
    pub(super) position: Lsn,
    /// It also has those that its copy saw.
    pub(super) copied: Visibility,
    pub(super) layout: Layout,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Standing {
    Follows,
    NeedsCopy,
}

/// One table in one run.
pub(super) struct Tracked<'a> {
    /// Its place among the run's tables.
    pub(super) index: usize,
    pub(super) loader: &'a Loader,
    pub(super) logged: LoggedTable,
    pub(super) generation: String,
    pub(super) hold: SlotHold,
    /// `None` if the hold has made it needless to read.
    pub(super) cursor: Option<Cursor>,
}

impl Layout {
    /// Whether the log tells of everything that has happened to the rows between this layout and
    /// the `later` one. It does not when a table is rewritten, a column gets a default or another
    /// type, or a partition comes or goes with rows in it.
    pub(super) fn leads_to(&self, later: &Self) -> bool {
        let is_kept = |(ours, theirs): (&LoggedColumn, &LoggedColumn)| {
            ours.name == theirs.name && ours.definition == theirs.definition
        };
        let has = |layout: &Self, wanted: &Storage| {
            layout.storage.iter().any(|it| it.relation == wanted.relation && it.file == wanted.file)
        };
        let added = later.columns.get(self.columns.len()..);
        (self.identity == later.identity && self.key == later.key)
            && self.columns.iter().zip(&later.columns).all(is_kept)
            && added.is_some_and(|added| added.iter().all(|column| !column.is_filled))
            && self.storage.iter().all(|storage| has(later, storage))
            && later.storage.iter().all(|storage| storage.is_empty || has(self, storage))
    }

    fn digest(&self) -> String {
        digest(format!("{self:?}").as_bytes())[..12].to_owned()
    }
}

impl Tracked<'_> {
    pub(super) fn name(&self) -> &str {
        &self.loader.settings.name
    }

    /// The name of its hold on the slot, which a rename must not change.
    pub(super) fn holder(&self) -> &str {
        &self.loader.settings.ledger_name
    }

    /// The key under the names that the table gives it. Empty if there is none.
    pub(super) fn key(&self) -> Vec<String> {
        let options = &self.loader.settings.read;
        self.logged.layout.key.iter().map(|name| options.renamed(name).to_owned()).collect()
    }

    pub(super) fn has_new_layout(&self) -> bool {
        self.cursor.as_ref().is_some_and(|cursor| cursor.layout != self.logged.layout)
    }

    /// Notes that the table has no changes up to `position`.
    pub(super) fn pass(&mut self, position: Lsn) {
        self.hold.through = position;
        if self.cursor.as_ref().is_some_and(|cursor| cursor.copied.end <= position)
            && !self.has_new_layout()
        {
            self.hold.layout = self.logged.layout.digest();
        }
    }

    /// Reads its checkpoint, unless its hold in `state` still speaks for that.
    async fn locate(
        &mut self,
        head: Option<Head>,
        state: &SlotState,
        deadline: &Deadline,
    ) -> Result<Standing> {
        let committer = &self.loader.committer;
        let known = state.holds.get(self.holder());
        let head = match head {
            Some(head) if head.plan.is_none() => head,
            Some(_) => {
                let worker = committer.runtime.new_id();
                committer.finished_head(&worker, deadline).await?.value
            }
            None => return Ok(Standing::NeedsCopy),
        };
        if let Some(known) = known
            && known.by == head.checkpointed_by
            && known.layout == self.logged.layout.digest()
        {
            self.hold = known.clone();
            return Ok(Standing::Follows);
        }

        self.cursor = committer.manifests.source_checkpoint(&head).await?.cursor()?;
        self.hold = SlotHold { by: head.checkpointed_by, ..SlotHold::default() };
        let cursor = self.cursor.as_ref().filter(|cursor| cursor.generation == state.generation);
        let Some(Cursor { position, layout, .. }) = cursor.cloned() else {
            return Ok(Standing::NeedsCopy);
        };
        self.hold.from = position;
        self.pass(known.map_or(position, |known| position.max(known.through)));

        let has_gap = known.is_some_and(|known| position < known.from)
            || Some(self.hold.through) < state.released
            || layout.identity != self.logged.layout.identity;
        match (self.loader.settings.mirrors_log(), has_gap) {
            (true, false) if layout.leads_to(&self.logged.layout) => Ok(Standing::Follows),
            (true, _) => Ok(Standing::NeedsCopy),
            (false, false) => Ok(Standing::Follows),
            (false, true) => Err(Error::blocked(format!(
                "some changes are missing from its log: it was rewound, or its table was made anew \
                 or was out of the family or the publication for a time. `lakemark recopy {}` adds \
                 the table's current rows, and goes on from there",
                shell_word(self.name())
            ))),
        }
    }
}

impl Capture<'_> {
    /// The catalog's word on the table of each of `loaders`.
    pub(super) async fn logged(&self, loaders: &[&Loader]) -> Result<Vec<Option<LoggedTable>>> {
        let name = |loader: &&Loader| match loader.settings.database().map(|source| &source.rows) {
            Some(Rows::Table(name)) => name.clone(),
            _ => TableName::default(),
        };
        self.log.tables(&loaders.iter().map(name).collect::<Vec<_>>()).await
    }

    /// A table's fault is its own. For all that are idle, this takes one query and one read.
    pub(super) async fn standings<'t>(
        &self,
        loaders: &[&'t Loader],
        state: &SlotState,
    ) -> Result<Vec<Result<(Tracked<'t>, Standing)>>> {
        let keys: Vec<_> = loaders.iter().map(|loader| loader.ledger.head_key()).collect();
        let heads = self.ledger.get_each::<Head>(&keys).await?;
        let mut standings = Vec::new();
        for (index, (logged, head)) in
            self.logged(loaders).await?.into_iter().zip(heads).enumerate()
        {
            let loader = loaders[index];
            let locate = async {
                let logged = self.check_table(loader, logged).await?;
                let (generation, hold) = (state.generation.clone(), SlotHold::default());
                let mut table = Tracked { index, loader, logged, generation, hold, cursor: None };
                let standing =
                    table.locate(head.map(|head| head.value), state, self.deadline).await?;
                Ok((table, standing))
            };
            standings.push(locate.await);
        }
        Ok(standings)
    }

    /// `table` as it stands after an update. `None` if that has not moved it on.
    pub(super) async fn moved_on<'t>(
        &self,
        mut table: Tracked<'t>,
        state: &SlotState,
    ) -> Result<Option<Tracked<'t>>> {
        let before = std::mem::take(&mut table.hold);
        let head = table.loader.ledger.find_head().await?.map(|head| head.value);
        let fresh = SlotState { generation: state.generation.clone(), ..SlotState::default() };
        let follows = table.locate(head, &fresh, self.deadline).await? == Standing::Follows;
        table.pass(table.hold.through.max(before.through));
        Ok((follows && table.hold.by != before.by && table.hold.from >= before.from)
            .then_some(table))
    }
}
