//! `stack`.

use lakemark_backends::{Deployment, Project, StackParameters, ambient_variables};
use lakemark_core::{Error, Result};

use crate::{args, context::Context, terminal};

pub(super) fn stack(context: &Context, args: args::Stack) -> Result<()> {
    if context.global.source.is_some() {
        return Err(Error::config(
            "`stack` reads a config. Write one with `lakemark init SOURCE --target TARGET`",
        ));
    }
    let variables = &context.global.variables;
    check_variables_are_given(variables)?;
    let deployment = Deployment {
        config: Project::config_path(context.global.config.as_deref()),
        variables: variables.clone(),
        account: args.account,
        region: args.region,
        also_read: args.also_read,
    };
    let stack = StackParameters::of(&context.project()?, &deployment)?;

    for warning in &stack.warnings {
        tracing::warn!("{warning}");
    }
    // A JSON string is a YAML string too.
    let line = |(name, value)| Ok(format!("{name}: {}", terminal::json(value)?));
    let lines = stack.parameters.iter().map(line).collect::<Result<Vec<_>>>()?;
    context.answer(&stack, |_| lines.join("\n"))
}

/// A value from the environment would decide the grants here, and then not reach the functions.
fn check_variables_are_given(given: &[String]) -> Result<()> {
    let names: Vec<_> = given.iter().filter_map(|it| Some(it.split_once('=')?.0.trim())).collect();
    let is_given = |name: &String| names.iter().any(|it| it.eq_ignore_ascii_case(name));
    match ambient_variables().into_keys().find(|name| !is_given(name)) {
        Some(name) => Err(Error::config(format!(
            "LAKEMARK_VAR_{name} is set here, but would not be for the functions. Give it as --var \
             {}=VALUE, or unset it",
            name.to_ascii_lowercase()
        ))),
        None => Ok(()),
    }
}
