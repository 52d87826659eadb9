const docs = document.getElementById("docs");
SwaggerUIBundle({ domNode: docs, url: docs.dataset.schema, deepLinking: true, validatorUrl: null, defaultModelsExpandDepth: -1 });
