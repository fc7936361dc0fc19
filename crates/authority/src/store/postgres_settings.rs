//! How to reach PostgreSQL. Whoever can change what passes on that connection can make themselves an
//! administrator, so one that leaves the host must use TLS, unless the setting says otherwise.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use authkey_io::file::{self, Access, FileError};
use authkey_proto::text;
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode, TargetSessionAttrs};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use crate::error::{Error, Result, ensure};

/// These files are in the state folder.
const PASSWORD_FILE: &str = "database.password";
const CA_FILE: &str = "database-ca.pem";
const MAX_FILE_LEN: usize = 1 << 20;

pub struct Settings {
    pub config: Config,
    pub tls: MakeRustlsConnect,
}

impl Settings {
    pub fn new(url: &str, folder: &Path) -> Result<Self> {
        // libpq has this name for what `require` means here.
        let url = url.trim().replace("sslmode=verify-full", "sslmode=require");
        let mut config: Config = url.parse().map_err(|error| {
            let why = describe(&error);
            Error::Invalid(format!(
                "`database` under [authority] is wrong ({why}); write it like \
                 \"postgresql://USER@HOST/DATABASE\""
            ))
        })?;
        let password_path = folder.join(PASSWORD_FILE);
        ensure!(
            config.get_password().is_none(),
            "`database` under [authority] holds a password, and every user can read that file; \
             put the password in {password_path:?} instead"
        );
        if let Some(bytes) =
            file::read_optional(&password_path, Access::PrivateOrRoot, MAX_FILE_LEN)?
        {
            config.password(text::decode(&bytes).text.trim());
        }
        config.application_name("authkey").target_session_attrs(TargetSessionAttrs::ReadWrite);
        if config.get_ssl_mode() == SslMode::Prefer {
            config.ssl_mode(if is_local(&config) { SslMode::Disable } else { SslMode::Require });
        }
        let mut roots = RootCertStore::empty();
        if config.get_ssl_mode() != SslMode::Disable {
            read_roots(&folder.join(CA_FILE), &mut roots)?;
        }
        let tls = ClientConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
            .with_safe_default_protocol_versions()
            .map_err(authkey_trust::Error::from)?
            .with_root_certificates(roots)
            .with_no_client_auth();
        Ok(Self { config, tls: MakeRustlsConnect::new(tls) })
    }
}

fn is_local(config: &Config) -> bool {
    let is_local_host = |host: &Host| match host {
        Host::Tcp(name) => {
            name == "localhost" || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
        }
        Host::Unix(_) => true,
    };
    config.get_hosts().iter().all(is_local_host)
        && config.get_hostaddrs().iter().all(IpAddr::is_loopback)
}

fn read_roots(path: &Path, roots: &mut RootCertStore) -> Result<(), FileError> {
    const REMEDY: &str = "put there the certificate of the CA that vouches for PostgreSQL's host";
    let pem = file::read_optional(path, Access::NotWorldWritable, MAX_FILE_LEN)?
        .ok_or_else(|| FileError::new(path, format_args!("there is no such file; {REMEDY}")))?;
    let pem = text::decode(&pem).text;
    let (added, _) =
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem.as_bytes()).flatten());
    if added == 0 {
        return Err(FileError::new(path, format_args!("it holds no certificate in PEM; {REMEDY}")));
    }
    Ok(())
}

/// The error's own text says only what kind it is.
pub fn describe(error: &tokio_postgres::Error) -> String {
    match (error.as_db_error(), std::error::Error::source(error)) {
        (Some(error), _) => error.message().into(),
        (None, Some(cause)) => format!("{error}: {cause}"),
        (None, None) => error.to_string(),
    }
}
