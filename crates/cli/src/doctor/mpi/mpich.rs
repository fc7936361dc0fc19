//! MPICH or MVAPICH, as `mpichversion` describes it.

use std::path::Path;

use super::{Bounds, Build, Setting, Stray};

const REBUILD: &str = "use an MPICH that was built with --with-device=ch4:ofi --with-libfabric=DIR";

pub fn describe(tool: &Path, setting: Setting, bounds: &Bounds) -> Result<Build, String> {
    let output = bounds.run(&mut setting.command(tool));
    output.ending.map_err(|why| why.to_string())?;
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
    let strays = setting.pins("MPIR_CVAR_").filter_map(|(variable, pinned)| {
        let value = setting.var(variable);
        let holds = match (variable, value.as_deref().map(str::to_ascii_lowercase).as_deref()) {
            ("MPIR_CVAR_CH4_NETMOD", None) => is_alone,
            (_, Some("yes" | "true" | "on")) => pinned == "1",
            (_, value) => value == Some(pinned),
        };
        (!holds).then_some(Stray { variable, pinned, value })
    });
    Ok(Build {
        name: format!("{family} {version}"),
        lack: (!has_ofi).then(|| (format!("has the device {device}"), REBUILD)),
        caller: tool.into(),
        libfabric: None,
        library: None,
        strays: strays.collect(),
    })
}
