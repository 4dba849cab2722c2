//! What every command has to hand: the project, a way to ask and to answer, and a deadline that
//! Ctrl-C ends.

use std::{
    cell::RefCell,
    io::{IsTerminal, Write},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use lakemark_backends::{OneJob, Project, Setup};
use lakemark_core::{Deadline, Error, Job, Result, Transform};
use serde::Serialize;
use tokio::signal::ctrl_c;
#[cfg(unix)]
use tokio::signal::unix::{SignalKind, signal};

use crate::{args::Global, terminal};

/// How long an interrupted command has to give up its claims.
const GRACE: Duration = Duration::from_secs(15);

pub(crate) struct Context {
    pub(crate) global: Global,
    pub(crate) setup: Setup,
    deadline: Deadline,
    /// Whether an interrupt must wait for the command to tidy up.
    is_writing: Arc<AtomicBool>,
    /// `Some` while answers are kept and not printed.
    kept: RefCell<Option<Vec<Answer>>>,
}

/// What a command would print, with `--json` and without.
pub(crate) type Answer = (serde_json::Value, String);

/// Waits for Ctrl-C or `SIGTERM`, and for ever if neither can be listened for.
async fn interrupt() {
    #[cfg(unix)]
    if let Ok(mut terminate) = signal(SignalKind::terminate()) {
        tokio::select! {
            _ = terminate.recv() => {}
            Ok(()) = ctrl_c() => {}
        }
        return;
    }
    if ctrl_c().await.is_err() {
        std::future::pending().await
    }
}

impl Context {
    pub(crate) fn new(global: Global, transforms: Vec<Arc<dyn Transform>>) -> Self {
        let setup = Setup {
            state: global.state.clone(),
            variables: global.variables.clone(),
            transforms,
            ..Setup::default()
        };
        Self {
            global,
            setup,
            deadline: Deadline::new(None),
            is_writing: Arc::default(),
            kept: RefCell::default(),
        }
    }

    /// From here on, an interrupt cancels the deadline and then ends the process.
    pub(crate) fn handle_signals(&self) {
        let deadline = self.deadline.clone();
        let is_writing = self.is_writing.clone();
        tokio::spawn(async move {
            interrupt().await;
            deadline.cancel();
            if is_writing.load(Ordering::SeqCst) {
                tracing::info!("stopping; press Ctrl-C again to stop at once");
                tokio::time::timeout(GRACE, interrupt()).await.ok();
            }
            std::process::exit(1);
        });
    }

    /// The deadline of work that writes. From here on, an interrupt lets that work give up its
    /// claims.
    pub(crate) fn start_writing(&self) -> &Deadline {
        self.is_writing.store(true, Ordering::SeqCst);
        &self.deadline
    }

    /// The config's jobs, or the one that `--source` and `--target` describe.
    pub(crate) fn project(&self) -> Result<Project> {
        match (&self.global.source, &self.global.target) {
            (None, Some(_)) => Err(Error::config("--target goes with --source, or with `run`")),
            _ => self.project_with(&self.setup),
        }
    }

    /// As [`Self::project`], but leaves a lone `--target` to the caller.
    pub(crate) fn project_with(&self, setup: &Setup) -> Result<Project> {
        match (self.global.source.clone(), self.global.target.clone()) {
            (Some(source), Some(target)) => {
                Project::of_one_job(&OneJob { source, target, ..OneJob::default() }, setup)
            }
            (Some(_), None) => {
                Err(Error::config("--source needs --target, the table's folder or s3:// prefix"))
            }
            (None, _) => Project::from_file(self.global.config.as_deref(), setup),
        }
    }

    /// Prints `value` as JSON, or the text that `render` makes of it.
    pub(crate) fn answer<T: Serialize>(
        &self,
        value: &T,
        render: impl FnOnce(&T) -> String,
    ) -> Result<()> {
        if let Some(kept) = self.kept.borrow_mut().as_mut() {
            kept.push((serde_json::to_value(value).map_err(Error::bug)?, render(value)));
            return Ok(());
        }
        terminal::print(&if self.global.json { terminal::json(value)? } else { render(value) })
    }

    /// Does `command`, and returns its answers instead of printing them.
    pub(crate) async fn keeping_answers<T>(
        &self,
        command: impl Future<Output = T>,
    ) -> (T, Vec<Answer>) {
        let outer = self.kept.replace(Some(Vec::new()));
        (command.await, self.kept.replace(outer).unwrap_or_default())
    }

    pub(crate) fn check_interrupt(&self) -> Result<()> {
        self.deadline.check_cancelled()
    }

    /// For a config that the command makes up, which has none of the user's variables.
    pub(crate) fn bare_setup(&self) -> Setup {
        Setup { variables: Vec::new(), ..self.setup.clone() }
    }

    /// As [`Self::answer`], with the job's name in the JSON.
    pub(crate) fn answer_about<T: Serialize>(
        &self,
        job: &Job,
        value: &T,
        render: impl FnOnce(&T) -> String,
    ) -> Result<()> {
        #[derive(Serialize)]
        struct About<'a, T> {
            job: &'a str,
            #[serde(flatten)]
            value: &'a T,
        }
        self.answer(&About { job: job.name(), value }, |_| render(value))
    }

    /// Fails unless the user agrees to `plan`.
    pub(crate) fn confirm(&self, plan: &str) -> Result<()> {
        if !std::io::stdin().is_terminal() {
            return Err(Error::config(format!(
                "{plan}. There is no terminal to ask at, so pass --yes to go ahead"
            )));
        }

        let mut answer = String::new();
        let mut stderr = std::io::stderr();
        let asked = write!(stderr, "{}. Go ahead? [y/N] ", terminal::printable(plan))
            .and_then(|()| std::io::stdin().read_line(&mut answer));
        match asked.map(|_| answer.trim().to_lowercase()).as_deref() {
            Ok("y" | "yes") => Ok(()),
            _ => Err(Error::blocked("nothing was changed")),
        }
    }
}

/// The job with this name, or the only one.
pub(crate) async fn one_job(project: &Project, name: Option<&str>) -> Result<Job> {
    match (name, &project.jobs[..]) {
        (Some(name), _) => project.job(name).await,
        (None, [only]) => Ok(only.clone()),
        (None, []) => Err(Error::config("the config has no jobs. Add one under [jobs.NAME]")),
        (None, jobs) => Err(Error::config(format!(
            "name a job: {}",
            jobs.iter().map(Job::name).collect::<Vec<_>>().join(", ")
        ))),
    }
}
