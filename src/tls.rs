//! The client's side of TLS, for upstreams, key servers and Redis.

use std::sync::{Arc, LazyLock};

use rustls::crypto::aws_lc_rs;
use rustls::pki_types::CertificateDer;
use rustls::{ClientConfig, RootCertStore};

/// `ca`, or else the system's root certificates, which are read from disk once.
pub fn roots(ca: Option<&[CertificateDer<'static>]>) -> Arc<RootCertStore> {
    static SYSTEM: LazyLock<Arc<RootCertStore>> =
        LazyLock::new(|| roots(Some(&rustls_native_certs::load_native_certs().certs)));
    let Some(certificates) = ca else { return SYSTEM.clone() };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates.iter().cloned());
    Arc::new(roots)
}

pub fn trusting(roots: Arc<RootCertStore>) -> Arc<ClientConfig> {
    let config = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .expect("the provider has cipher suites for the default versions");
    Arc::new(config.with_root_certificates(roots).with_no_client_auth())
}
