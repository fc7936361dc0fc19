//! MPICH or MVAPICH, as `mpichversion` describes it.

use std::path::Path;

use super::installation::{Bypass, Installation};
use crate::doctor::context::Context;
use crate::doctor::runner::Runner;

const REBUILD: &str = "use an MPICH that was built with --with-device=ch4:ofi --with-libfabric=DIR";

pub fn describe(tool: &Path, context: Context, runner: &Runner) -> Result<Installation, String> {
    let output = runner.run(&mut context.command(tool));
    if let Some(why) = output.failure {
        return Err(why);
    }
    let field = |name: &str| {
        let mut fields = output.stdout.lines().filter_map(|line| line.split_once(':'));
        let value = fields.find(|(key, _)| key.ends_with(name)).map(|(_, value)| value.trim());
        value.ok_or(format!("prints no {name}"))
    };
    let (version, device) = (field("Version")?, field("Device")?);
    let family = if output.stdout.starts_with("MVAPICH") { "MVAPICH" } else { "MPICH" };
    let mut modules = device.split([':', ',', ' ']);
    let has_ofi = modules.next() == Some("ch4") && modules.clone().any(|module| module == "ofi");
    let is_alone = modules.all(|module| module == "ofi");
    let bypasses = Context::forced("MPIR_CVAR_").filter_map(|(variable, forced)| {
        let value = context.var(variable);
        let is_safe = match (variable, value.as_deref().map(str::to_ascii_lowercase).as_deref()) {
            ("MPIR_CVAR_CH4_NETMOD", None) => is_alone,
            (_, Some("yes" | "true" | "on")) => forced == "1",
            (_, value) => value == Some(forced),
        };
        (!is_safe).then_some(Bypass { variable, forced, value })
    });
    Ok(Installation {
        name: format!("{family} {version}"),
        unsupported: (!has_ofi).then(|| (format!("has the device {device}"), REBUILD)),
        libfabric_user: tool.into(),
        libfabric: None,
        library: None,
        bypasses: bypasses.collect(),
    })
}
