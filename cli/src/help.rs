//! The overview that `--help` prints. Clap would list all commands under one heading.

use std::fmt::Write;

use clap::{Command, CommandFactory};

use crate::args::Cli;

const GROUPS: [(&str, &[&str]); 7] = [
    ("Set up", &["init", "preview", "check", "stack", "doctor"]),
    ("Load", &["run", "watch", "retry", "skip", "adopt"]),
    ("Read tables", &["show", "sql", "quarantine"]),
    ("See how jobs are doing", &["status", "runs", "explain", "verify", "report"]),
    ("Change a table", &["schema", "repartition", "reload", "unload", "rewind", "reset", "erase"]),
    (
        "Operate and repair",
        &[
            "suspend", "resume", "cancel", "compact", "redrive", "repair", "recover", "slot",
            "recopy",
        ],
    ),
    ("For editors and shells", &["config-schema", "completions"]),
];

/// The command line, with its commands grouped by task.
pub(crate) fn command() -> Command {
    let command = Cli::command();
    let style = *command.get_styles().get_header();
    let width = command.get_subcommands().map(|it| it.get_name().len()).max().unwrap_or_default();

    let mut groups = String::new();
    for (heading, names) in GROUPS {
        writeln!(groups, "{style}{heading}:{style:#}").ok();
        for own in names.iter().filter_map(|name| command.find_subcommand(name)) {
            let about = own.get_about().unwrap_or_default();
            writeln!(groups, "  {:width$}  {about}", own.get_name()).ok();
        }
        groups.push('\n');
    }
    command.help_template(format!(
        "{{about}}\n\n{{usage-heading}} \
         {{usage}}\n\n{groups}{style}Options:{style:#}\n{{options}}{{after-help}}"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_is_well_formed_and_in_one_group() {
        let command = command();
        let mut known: Vec<_> = command.get_subcommands().map(Command::get_name).collect();
        let mut grouped = GROUPS.map(|(_, names)| names).concat();
        known.sort_unstable();
        grouped.sort_unstable();

        assert_eq!(grouped, known);
        command.debug_assert();
    }
}
