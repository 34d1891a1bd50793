//! Making and reading a cluster's certificates.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use cordage_policy::config::cluster::Credentials;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};

/// A certificate and its private key, as PEM.
pub struct Pair {
    pub certificate: String,
    pub key: String,
}

fn named(name: &str) -> DistinguishedName {
    let mut subject = DistinguishedName::new();
    subject.push(DnType::CommonName, name);
    subject
}

fn authority_terms() -> CertificateParams {
    let mut terms = CertificateParams::default();
    terms.distinguished_name = named("cordage cluster authority");
    terms.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    terms.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    terms
}

/// Makes a cluster's authority.
pub fn new_authority() -> Result<Pair> {
    let key = KeyPair::generate()?;
    Ok(Pair { certificate: authority_terms().self_signed(&key)?.pem(), key: key.serialize_pem() })
}

/// Makes a host's certificate, with the key of an authority that [`new_authority`] has made.
pub fn new_host(authority_key: &str, name: &str) -> Result<Pair> {
    let signer = KeyPair::from_pem(authority_key).context("the authority's key is unreadable")?;
    let mut terms = CertificateParams::new([name.to_owned()])?;
    terms.distinguished_name = named(name);
    terms.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    terms.extended_key_usages =
        vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
    let key = KeyPair::generate()?;
    let certificate = terms.signed_by(&key, &Issuer::new(authority_terms(), signer))?;
    Ok(Pair { certificate: certificate.pem(), key: key.serialize_pem() })
}

/// What [`Credentials`] name.
pub(crate) struct Loaded {
    pub(crate) roots: Arc<RootCertStore>,
    /// Never empty.
    pub(crate) chain: Vec<CertificateDer<'static>>,
    pub(crate) key: PrivateKeyDer<'static>,
    pub(crate) provider: Arc<CryptoProvider>,
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let all = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let all = all.with_context(|| format!("cannot read certificates from {path:?}"))?;
    ensure!(!all.is_empty(), "{path:?} holds no PEM certificate");
    Ok(all)
}

impl Loaded {
    pub(crate) fn read(files: &Credentials) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        for root in read_certificates(&files.authority)? {
            roots.add(root).with_context(|| format!("{:?} is no authority", files.authority))?;
        }
        let key = PrivateKeyDer::from_pem_file(&files.key);
        let key = key.with_context(|| format!("cannot read a private key from {:?}", files.key))?;
        #[allow(deprecated, reason = "its want of post-quantum key exchange is a documented limit")]
        let mut provider = ring::default_provider();
        // The fastest on processors that have AES.
        provider
            .cipher_suites
            .sort_by_key(|it| *it != ring::cipher_suite::TLS13_AES_128_GCM_SHA256);
        let chain = read_certificates(&files.certificate)?;
        Ok(Self { roots: roots.into(), chain, key, provider: provider.into() })
    }

    pub(crate) fn client(&self) -> Result<Arc<ClientConfig>> {
        let config = ClientConfig::builder_with_provider(self.provider.clone())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(self.roots.clone())
            .with_client_auth_cert(self.chain.clone(), self.key.clone_key());
        Ok(Arc::new(config.context("the key does not go with the certificate")?))
    }
}
