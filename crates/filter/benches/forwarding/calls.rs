//! How long the enforcer's calls take under the full policy.

use std::time::Instant;

use authkey_filter::{Filter, Nftables};

use crate::network::Network;
use crate::policy::{self, HOSTS, HOSTS_PER_JOB};
use crate::spread::Spread;

const OFTEN: usize = 31;
const SELDOM: usize = 5;

pub fn report() {
    let _network = Network::new();
    let mut filter = policy::guard(HOSTS);
    println!(
        "\n## Changing the filter\n\n\
         Milliseconds under the full policy of {} paths, running `nft` included.\n\n\
         | Call | Runs | Median and quartiles | Most |\n|---|--:|--:|--:|",
        filter.paths().len()
    );
    let mut row = |name: &str, runs: usize, call: &dyn Fn(&mut Filter, usize)| {
        let times = Spread::of((0..runs).map(|run| {
            let started = Instant::now();
            call(&mut filter, run);
            started.elapsed().as_secs_f64() * 1e3
        }));
        println!("| {name} | {runs} | {} | {:.1} |", times.cell(1), times.most);
    };
    let job = |run: usize| {
        let first = HOSTS + run * HOSTS_PER_JOB;
        policy::paths(first..first + HOSTS_PER_JOB).into_iter()
    };
    let open = |filter: &mut Filter, run| {
        filter.update(job(run).map(|(path, end)| (path, Some(end)))).unwrap();
    };
    row("open a job's paths", OFTEN, &open);
    row("renew them", OFTEN, &open);
    row("close them", OFTEN, &|filter, run| {
        filter.update(job(run).map(|(path, _)| (path, None))).unwrap();
    });
    row("look for ended paths, as each second", OFTEN, &|filter, _| filter.maintain().unwrap());
    row("read the drop counts, as each second", OFTEN, &|filter, _| drop(filter.drops().unwrap()));
    row("renew every path at once", SELDOM, &|filter, _| {
        filter.replace(policy::layout(), policy::paths(0..HOSTS)).unwrap();
    });
    row("restart, and keep every path", SELDOM, &|filter, _| {
        *filter = Filter::start(Box::new(Nftables::default()), policy::layout()).unwrap();
        assert_eq!(filter.paths().len(), 2 * HOSTS);
    });
}
