# A scheduler that is running already, behind TLS. Under `dask` go any of Dask's own settings.
address: tls://head:8786
dask:
  distributed:
    comm:
      require-encryption: true
      tls:
        ca-file: ca.pem
        client:
          cert: client.pem
          key: client.key
