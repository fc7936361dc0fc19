//! Both back ends on a real kernel, in namespaces of the tests' own.
//!
//! Many kernels lack flower, so its tests are ignored here, and `rdma-core-ci/run flower` runs
//! them.

mod cases;
mod counted;
mod frame;
mod lifetime;
mod namespace;
mod network;
mod offload;
mod ports;
mod testbed;
mod verdicts;

/// Each becomes a test in the module `$backend`, and is given what makes a back end.
macro_rules! tests {
    ($backend:ident, $new:expr, #[$attribute:meta] $($module:ident::$test:ident),*) => {
        mod $backend {
            $(#[test] #[$attribute] fn $test() {
                let name = concat!(stringify!($backend), "::", stringify!($test));
                let arguments = ["--include-ignored", "--exact", name];
                crate::namespace::as_root(&arguments, || crate::$module::$test(|| Box::new($new)));
            })*
        }
    };
}

macro_rules! on_both {
    ($($module:ident::$test:ident),*) => {
        tests!(nftables, authkey_filter::Nftables::default(), #[cfg(test)] $($module::$test),*);
        tests!(
            flower,
            authkey_filter::Flower::new(authkey_filter::Offload::Off),
            #[ignore = "needs tc flower"] $($module::$test),*
        );
    };
}

on_both!(
    verdicts::drops_and_counts_crafted_frames,
    verdicts::ipsec_passes_only_on_a_path_and_only_if_it_is_on,
    verdicts::real_stacks_talk_but_not_to_the_bridge,
    verdicts::reserved_frames_teach_the_bridge_nothing,
    lifetime::paths_end_on_time_with_no_enforcer,
    lifetime::churn_loses_nothing_and_opens_nothing,
    lifetime::a_stream_finds_no_gap_between_layouts,
    lifetime::follows_the_layout_and_mends_itself,
    ports::a_failing_port_holds_up_no_other,
    ports::a_missing_hosts_address_is_refused_from_the_wire,
    ports::a_port_off_its_bridge_is_closed
);

tests!(
    nftables_alone,
    authkey_filter::Nftables::default(),
    #[cfg(test)]
    ports::a_port_that_goes_at_every_try_holds_up_no_other,
    ports::the_ports_own_rules_are_put_back,
    ports::only_an_old_kernel_does_without_the_egress_hook
);

tests!(
    flower_offload,
    crate::offload::rehearsed(),
    #[ignore = "needs tc flower"]
    ports::a_failing_port_holds_up_no_other,
    ports::a_port_that_goes_midway_holds_up_no_other,
    offload::a_port_that_is_remade_midway_keeps_no_shortcut,
    offload::a_closed_port_is_closed_in_the_nic_too,
    offload::a_port_that_keeps_rejoining_waits_closed,
    offload::a_refused_offload_closes_the_ports,
    offload::a_refused_path_holds_up_no_other,
    offload::shortcuts_refuse_what_software_does,
    offload::shortcuts_carry_what_is_allowed_and_expire
);
