//! Routes each request to its handler, and audits each refusal.

use std::time::Duration;

use authkey_audit::{Event, Record};
use authkey_cluster::wire::{
    AdminRequest, ClientRole, EnforcerRequest, NodeRequest, Refusal, Request, Response,
    SchedulerRequest, WATCH_TIMEOUT,
};
use authkey_proto::shared::KeyRequest;
use authkey_proto::{Denial, DenyReason, NodeName};
use authkey_trust::boot::PcrValues;
use tokio::sync::{oneshot, watch};
use tracing::debug;

use super::Api;
use super::access::{AdminHandler, NodeHandler, SchedulerHandler};
use super::connection::{Connection, Exchange};
use crate::error::{Error, Result};

/// A job's renewal notifies no watcher, because all jobs are renewed at once. An enforcer learns of
/// renewals by asking this often.
const ENFORCER_POLLS_PER_LEASE: u32 = 16;

pub enum Reply {
    Now(Response),
    /// Handle `retry` if a change comes within `max_wait` of the request, or else report no change.
    AwaitChange {
        changed: watch::Receiver<()>,
        max_wait: Duration,
        retry: Request,
    },
    /// Handle the request after this pause.
    Later(Duration, Request),
    /// Wait for a node's quote, and call `finish` with its values if they come.
    AwaitQuote {
        quoted: oneshot::Receiver<PcrValues>,
        finish: AfterQuote,
    },
}

type AfterQuote = Box<dyn FnOnce(&Api, Option<PcrValues>) -> Response + Send>;

impl Api {
    /// This is the one place where a refusal becomes a response, so that none goes unaudited.
    pub fn handle(&self, connection: &mut Connection, request: Request) -> Reply {
        connection.subject = None;
        self.request_latency.time(|| self.route(connection, request)).unwrap_or_else(|error| {
            if let Error::Refused(Refusal { reason, detail }) = &error {
                debug!("refused a request from {}: {error}", connection.from);
                let record = self.record(Event::Deny).because(Denial::ours(*reason));
                let record = Record { detail: detail.clone(), ..record };
                self.audit_best_effort(connection.describe(record));
            }
            Reply::Now(error.into_response())
        })
    }

    fn route(&self, connection: &mut Connection, request: Request) -> Result<Reply> {
        self.availability.check().map_err(Error::Unavailable)?;
        if let Some(pause) = self.recovery_pause(connection, &request) {
            return Ok(Reply::Later(pause, request));
        }
        match request {
            Request::Recover(receipt, snapshot) => {
                self.recover(connection, &receipt, snapshot.as_deref()).map(Reply::Now)
            }
            Request::Enrol(join) => self.begin_enrolment(connection, *join).map(Reply::Now),
            Request::Activate(answer) => self.finish_enrolment(connection, &answer).map(Reply::Now),
            Request::Scheduler(request) => {
                let prefix = self.require_role(&connection.client, ClientRole::Scheduler)?.prefix;
                route_scheduler(
                    &SchedulerHandler { api: self, prefix },
                    &mut connection.exchange,
                    request,
                )
                .map(Reply::Now)
            }
            Request::Admin(request) => {
                let name = self.require_role(&connection.client, ClientRole::Admin)?.name;
                route_admin(AdminHandler { api: self, name, from: connection.from }, request)
            }
            Request::Node(request) => {
                route_node(self.require_node(connection, may_change(&request))?, request)
            }
            Request::Enforcer(request) => {
                Ok(route_enforcer(self.require_node(connection, false)?, request))
            }
        }
    }

    fn audit_heads(&self, node: &NodeName) -> Result<Response> {
        Ok(Response::Heads(self.state().store.audit_heads(node)?.into_vec()))
    }
}

fn may_change(request: &NodeRequest) -> bool {
    use NodeRequest::*;
    match request {
        Watch(_)
        | WatchWithPeers(_)
        | Certify
        | Grant(..)
        | CheckJob(_)
        | Heads
        | Keys(_, KeyRequest::Next(_)) => false,
        CheckBoot(_) | ReportHealth(_) | Upload(_) | Audit(..) | FindNode(_) => false,
        Report(report) => !report.used.is_empty() || !report.finished.is_empty(),
        Attest(_)
        | Keys(..)
        | RegisterUserJob { .. }
        | ReleaseUserJob { .. }
        | ReportKeyUse(..) => true,
    }
}

fn route_node(mut handler: NodeHandler<'_>, request: NodeRequest) -> Result<Reply> {
    let response = match request {
        NodeRequest::Report(report) => handler.apply_report(report)?,
        NodeRequest::Heads => {
            drop(handler.state);
            handler.api.audit_heads(handler.node.name())?
        }
        _ if handler.state.records.enforcers.contains(handler.node.name()) => {
            let why = "an enforcer runs no jobs; stop the agent there, or unbind its ports";
            return Err(Refusal::new(DenyReason::NotPermitted, why).into());
        }
        NodeRequest::Watch(known) | NodeRequest::WatchWithPeers(known)
            if handler.wants_receipt(known) =>
        {
            Response::ReceiptWanted
        }
        NodeRequest::Watch(known) | NodeRequest::WatchWithPeers(known) => {
            let with_peers = matches!(request, NodeRequest::WatchWithPeers(_));
            let changed = handler.subscribe();
            let wait =
                Reply::AwaitChange { changed, max_wait: WATCH_TIMEOUT, retry: request.into() };
            return Ok(handler.snapshot_if_changed(known, with_peers).map_or(wait, Reply::Now));
        }
        NodeRequest::Certify => handler.sign_certificate()?,
        NodeRequest::Grant(job, evidence) => handler.sign_or_refuse_grant(job, evidence)?,
        NodeRequest::Attest(quote) => handler.deliver_quote(&quote)?,
        NodeRequest::CheckJob(job) => handler.check_job(&job)?,
        NodeRequest::Keys(requester, request) => handler.manage_keys(requester, request)?,
        NodeRequest::RegisterUserJob { uid, name, run_id, nodes } => {
            handler.register_user_job(uid, &name, run_id, &nodes)?
        }
        NodeRequest::ReleaseUserJob { uid, job, run_id } => {
            handler.release_user_job(uid, job, run_id)?
        }
        NodeRequest::ReportKeyUse(job, since, key) => handler.report_key_use(job, since, key)?,
        NodeRequest::CheckBoot(quote) => handler.check_boot(quote)?,
        NodeRequest::ReportHealth(health) => {
            drop(handler.state);
            handler.api.store_health(handler.node.name(), health)?
        }
        NodeRequest::Upload(batch) => {
            drop(handler.state);
            handler.api.store_upload(handler.node.name(), &batch)?
        }
        NodeRequest::Audit(uid, query) => handler.query_audit(uid, &query)?,
        NodeRequest::FindNode(address) => {
            Response::NodeAt(handler.state.records.nodes.owner_of(address).cloned())
        }
    };
    Ok(Reply::Now(response))
}

fn route_scheduler(
    scheduler: &SchedulerHandler<'_>,
    exchange: &mut Exchange,
    request: SchedulerRequest,
) -> Result<Response> {
    match request {
        SchedulerRequest::Start(component) => scheduler.start_job(&component),
        SchedulerRequest::BeginReconcile => Ok(scheduler.begin_reconcile(exchange)),
        SchedulerRequest::Reconcile(listing, interval) => {
            let began = exchange.reconcile_began.take().ok_or(DenyReason::Malformed)?;
            scheduler.reconcile(&listing, interval, began)
        }
        SchedulerRequest::ReportFailure(why) => scheduler.report_failure(&why),
        SchedulerRequest::StartNamed { job, uid, nodes } => {
            scheduler.start_named(job, uid, &nodes.parse()?)
        }
        SchedulerRequest::RenewNamed(jobs) => scheduler.renew_named(jobs),
        SchedulerRequest::EndNamed { jobs, is_requeue } => scheduler.end_named(jobs, is_requeue),
    }
}

fn route_enforcer(mut handler: NodeHandler<'_>, request: EnforcerRequest) -> Reply {
    match request {
        EnforcerRequest::ReportError(error) => Reply::Now(handler.set_enforcer_error(error)),
        EnforcerRequest::Fetch => Reply::Now(handler.whole_filter_policy()),
        EnforcerRequest::Watch(known) if handler.wants_receipt(known) => {
            Reply::Now(Response::ReceiptWanted)
        }
        EnforcerRequest::Watch(known) => {
            let changed = handler.subscribe();
            let max_wait = WATCH_TIMEOUT.min(handler.api.lease() / ENFORCER_POLLS_PER_LEASE);
            let wait = Reply::AwaitChange { changed, max_wait, retry: request.into() };
            handler.filter_policy_if_changed(known).map_or(wait, Reply::Now)
        }
    }
}

fn route_admin(admin: AdminHandler<'_>, request: AdminRequest) -> Result<Reply> {
    let api = admin.api;
    let response = match request {
        AdminRequest::Overview => Response::Overview(api.overview()),
        AdminRequest::Metrics => Response::Metrics(api.metrics()),
        AdminRequest::Nodes => Response::Nodes(api.list_nodes()),
        AdminRequest::Jobs => Response::Jobs(api.list_jobs()),
        AdminRequest::Heads(node) => api.audit_heads(&node)?,
        AdminRequest::Admit(admissions) => admin.admit_nodes(admissions)?,
        AdminRequest::Reinstate(admission) => admin.reinstate_node(admission)?,
        AdminRequest::Approve { nodes, pin } => admin.approve_nodes(&nodes.parse()?, pin)?,
        AdminRequest::Tokens { nodes, replace, pin, lifetime } => {
            admin.make_tokens(&nodes.parse()?, pin, replace, lifetime)?
        }
        AdminRequest::UnusedTokens => Response::UnusedTokens(api.list_tokens()),
        AdminRequest::CancelTokens(nodes) => admin.cancel_tokens(&nodes.parse()?)?,
        AdminRequest::ImportBoot(states) => admin.import_boot_states(states)?,
        AdminRequest::Audit(query) => api.query_audit(&query, None)?,
        AdminRequest::Revoke(nodes) => admin.revoke_nodes(&nodes.parse()?)?,
        AdminRequest::Forget(nodes) => admin.forget_nodes(&nodes.parse()?)?,
        AdminRequest::Boot => {
            Response::Boot(api.state().records.boot_states.values().cloned().collect())
        }
        AdminRequest::RecordBoot { name, node, selection } => {
            let quoted = admin.request_quote(&node, selection)?;
            let finish = move |api: &Api, values| {
                let admin = AdminHandler { api, name: admin.name, from: admin.from };
                admin.add_boot_state(name, node, values).unwrap_or_else(Error::into_response)
            };
            return Ok(Reply::AwaitQuote { quoted, finish: Box::new(finish) });
        }
        AdminRequest::RemoveBoot(name) => admin.remove_boot_state(&name)?,
        AdminRequest::RevokeKeys(uid) => admin.revoke_keys(uid)?,
        AdminRequest::RevokeJob(job, lifetime) => admin.revoke_job(job, lifetime)?,
        AdminRequest::ReinstateJob(job) => admin.reinstate_job(job)?,
        AdminRequest::Roots => Response::Roots(api.state().keyring.roots.clone()),
        AdminRequest::Rotate { now } => admin.rotate_key(now)?,
        AdminRequest::Identities => {
            Response::Identities(api.state().records.identities.values().cloned().collect())
        }
        AdminRequest::AddIdentity(identity) => admin.add_identity(identity)?,
        AdminRequest::RemoveIdentity(name) => admin.remove_identity(&name)?,
        AdminRequest::Enforcers => Response::Enforcers(api.list_enforcers()),
        AdminRequest::Bind(ports) => admin.bind_ports(ports)?,
        AdminRequest::Unbind(name, port) => admin.unbind_port(name, &port)?,
    };
    Ok(Reply::Now(response))
}
