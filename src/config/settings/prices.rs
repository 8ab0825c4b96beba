//! `prices`

use std::sync::Arc;

use jiff::Timestamp;

use super::named_files::NamedFiles;
use crate::config::catalogue::{CatalogueSlot, CatalogueSource};
use crate::config::declaration::{Declaration, declare};
use crate::config::notation;
use crate::config::price_fields::{self, Backing};
use crate::config::yaml::Entry;
use crate::policy::pricing::{PriceList, PriceTable, Unit};

#[derive(Clone, Debug)]
pub struct PriceSettings {
    pub models: Arc<PriceTable>,
    pub catalogue: Option<Arc<CatalogueSlot>>,
}

declare! {
    pub struct PricesFields {
        /// A file or a URL in the format of pydantic/genai-prices. A URL is fetched daily.
        catalogue = text();
        /// Patterns of models, with their prices. The first that fits beats the catalogue.
        models = map_of(price_fields::shape(Backing::Catalogue)).with("minProperties", 1);
    }
}

impl PriceSettings {
    /// The catalogue is opened later, once flags have had their say on `data`.
    pub(super) fn read(entry: Entry, files: &NamedFiles) -> Option<Self> {
        let section = PricesFields::section(entry)?;
        let backing = if section.catalogue().is_given() { Backing::Catalogue } else { Backing::Nothing };
        if backing == Backing::Nothing && !section.models().is_given() {
            return section.lacks("catalogue or models", "add one, as in \"catalogue: prices.json\"");
        }
        let by_model = section.models().read(|entry| price_fields::table(entry, backing)).unwrap_or_default();
        let source = section.catalogue().read(|entry| match entry.text()?.contains("://") {
            true => entry.parse(|text| Ok(CatalogueSource::Url(notation::web_url(text)?.0))),
            false => files.path(entry).map(CatalogueSource::File),
        });
        let catalogue = source.map(|source| CatalogueSlot::new(source).into());
        Some(Self { models: PriceTable { by_model, default: None }.into(), catalogue })
    }

    pub fn list(&self, time: Timestamp) -> PriceList {
        let catalogue = self.catalogue.as_ref().and_then(|slot| Some(slot.edition.load().as_ref()?.catalogue.clone()));
        let lacks_catalogue = self.catalogue.is_some() && catalogue.is_none();
        PriceList { catalogue, lacks_catalogue, time, ..PriceList::of_table(self.models.clone(), Unit::UsdMicro) }
    }

    pub fn is_fetched(&self) -> bool {
        self.catalogue.as_ref().is_some_and(|slot| matches!(slot.source, CatalogueSource::Url(_)))
    }
}
