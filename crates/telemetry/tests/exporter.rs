//! The exporter on real sockets, and the text that it serves.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use authkey_audit::{AuditTrail, Origin, TrailSettings};
use authkey_telemetry::{Exporter, LatencyHistogram, Metrics};

fn start() -> Exporter {
    Exporter::start(([127, 0, 0, 1], 0).into(), || "# TYPE up gauge\nup 1\n".into()).unwrap()
}

fn ask(exporter: &Exporter, request: &str) -> String {
    let mut stream = TcpStream::connect(exporter.address()).unwrap();
    let mut answer = String::new();
    stream.write_all(request.as_bytes()).unwrap();
    stream.read_to_string(&mut answer).unwrap();
    answer
}

#[test]
fn only_get_metrics_is_served() {
    let exporter = start();
    for (request, status) in [
        ("GET /metrics HTTP/1.1\r\nHost: n1\r\n\r\n", 200),
        ("GET /metrics?x=1 HTTP/1.0\r\n\r\n", 200),
        ("GET / HTTP/1.1\r\n\r\n", 404),
        ("POST /metrics HTTP/1.1\r\n\r\n", 405),
        ("\x16\x03\x01", 400),
        (&format!("GET /{}", "a".repeat(8192 - 5)), 431),
    ] {
        let answer = ask(&exporter, request);
        assert!(answer.starts_with(&format!("HTTP/1.1 {status} ")), "{answer}");
        assert_eq!(answer.ends_with("\nup 1\n"), status == 200, "{answer}");
    }
}

#[test]
fn stalled_clients_keep_nobody_out_and_are_disconnected() {
    let exporter = start();
    let connect = |_| TcpStream::connect(exporter.address()).unwrap();
    let stalled: Vec<_> = (0..50).map(connect).collect();
    assert!(ask(&exporter, "GET /metrics HTTP/1.1\r\n\r\n").ends_with("\nup 1\n"));
    for mut stream in stalled {
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    }
}

#[test]
fn dropping_it_frees_its_port() {
    let exporter = start();
    let address = exporter.address();
    let _stalled = TcpStream::connect(address).unwrap();
    assert!(TcpListener::bind(address).is_err());
    drop(exporter);
    TcpListener::bind(address).unwrap();
}

#[test]
fn odd_help_and_values_are_spelt_as_prometheus_reads_them() {
    let folder = tempfile::tempdir().unwrap();
    let origin = Origin { job: None, uid: 0, node: "n".into() };
    let trail = AuditTrail::open(folder.path(), origin, TrailSettings::default()).unwrap();
    let latency = LatencyHistogram::default();
    latency.observe(Duration::from_millis(3));
    let text = Metrics::new(&trail)
        .counter("a", "b\n\\", 3)
        .flag("up", "b", true)
        .histogram("h", "b", &latency)
        .encode();
    for lines in [
        "# HELP authkey_a_total b\\n\\\\.\n# TYPE authkey_a_total counter\nauthkey_a_total 3\n",
        "\nauthkey_up 1\n",
        "\nauthkey_h_bucket{le=\"0.002\"} 0\nauthkey_h_bucket{le=\"0.004\"} 1\n",
    ] {
        assert!(text.contains(lines), "{text}");
    }
    for (value, spelt) in
        [(0.5, "0.5"), (f64::INFINITY, "+Inf"), (f64::NEG_INFINITY, "-Inf"), (f64::NAN, "NaN")]
    {
        let text = Metrics::new(&trail).seconds("a", "b", value).encode();
        assert!(text.ends_with(&format!("# TYPE authkey_a gauge\nauthkey_a {spelt}\n")), "{text}");
    }
}
