"""One module for each kind of store. Other packages reach them through `storage.location`."""
